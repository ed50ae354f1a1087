// Writes HLO computations and modules.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/call.h"
#include "xla/hlo/message.h"
#include "xla/hlo/shape.h"

namespace xla_coll::hlo {

// A value of xla::CustomCallApiVersion.
inline constexpr int64_t kTypedFfi = 4;

// An instruction whose result is an array.
struct Value {
  int64_t id = 0;
  TensorSpec spec;
};
using Values = std::vector<Value>;

std::vector<TensorSpec> Specs(std::span<const Value> values);

// An instruction of any shape.
struct Node {
  int64_t id = 0;
  Message shape;
};

Node NodeOf(const Message& instruction);

// Builds one computation. It infers result shapes but does not verify operands; XLA does.
class Builder {
 public:
  // `next_id` numbers the instructions and computations of the whole module.
  Builder(std::string name, int64_t& next_id) : name_(std::move(name)), next_id_(next_id) {}

  // Any instruction; `fields` holds whatever its opcode needs besides.
  int64_t Instruction(std::string_view opcode, const Message& shape,
                      std::span<const int64_t> operands, Message fields = {});
  Value Op(std::string_view opcode, TensorSpec spec, const Values& operands, Message fields = {});
  // An instruction that yields a tuple, and its elements.
  Values TupleOp(std::string_view opcode, const std::vector<TensorSpec>& specs,
                 std::span<const int64_t> operands, Message fields = {});

  // Takes over an instruction of an existing computation, with its id.
  void Append(Message instruction);
  // Gives the latest instruction the id of `original`, so that its users use that one instead.
  void StandIn(const Message& original);

  Node Emit(std::string_view opcode, Message shape, const std::vector<Node>& operands,
            Message fields = {});
  Node Pair(const Node& first, const Node& second);
  Node Element(const Node& tuple, size_t index);

  Node Parameter(const Message& shape);
  Value Parameter(const TensorSpec& spec) { return {Parameter(ArrayShape(spec)).id, spec}; }
  int64_t Tuple(const Values& values, Message fields = {});

  // An int32 literal of one element, whose `dims` are all 1.
  Value Constant(int32_t value, Dims dims = {});
  Value Full(const TensorSpec& spec, int32_t value);
  Value Broadcast(const Value& value, Dims dims, const Dims& axes = {});
  Value Convert(const Value& value, DType dtype);
  Value Bitcast(const Value& value, DType dtype);
  Value Reshape(const Value& value, Dims dims);
  Value Flatten(const Value& value) { return Reshape(value, {Product(value.spec.dims)}); }
  Value Transpose(const Value& value, const Dims& order);
  Value Slice(const Value& value, size_t axis, int64_t start, int64_t size);
  Value Concatenate(const Values& values, size_t axis);
  Value Compare(const Value& left, const char* direction, const Value& right);
  // `value` where `mask` holds, and `other` elsewhere. The axes of `mask` are the leading ones.
  Value Select(const Value& mask, const Value& value, const Value& other);
  // The same, with zero bits elsewhere.
  Value Mask(const Value& mask, const Value& value) {
    return Select(mask, value, Full(value.spec, 0));
  }

  // The HloComputationProto whose root is the latest instruction.
  Message Finish();
  // One that replaces `original`, whose name and id it keeps.
  Message FinishAs(Message original, const Node& root) const;

 private:
  std::string name_;
  int64_t& next_id_;
  std::vector<Message> instructions_;
  int64_t parameters_ = 0;
};

std::vector<int64_t> Ids(std::span<const Value> values);

// A serialized HloModuleProto. Callees come before their callers, and the entry comes last.
std::string SerializeModule(const std::vector<Message>& computations);

}  // namespace xla_coll::hlo
