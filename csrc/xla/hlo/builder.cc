#include "xla/hlo/builder.h"

#include <algorithm>
#include <array>
#include <map>

#include "core/error.h"
#include "xla/hlo/schema.h"
#include "xla/hlo/shape.h"

namespace xla_coll::hlo {

namespace field = hlo_instruction;

std::vector<TensorSpec> Specs(std::span<const Value> values) {
  std::vector<TensorSpec> specs(values.size());
  std::ranges::transform(values, specs.begin(), &Value::spec);
  return specs;
}

std::vector<int64_t> Ids(std::span<const Value> values) {
  std::vector<int64_t> ids(values.size());
  std::ranges::transform(values, ids.begin(), &Value::id);
  return ids;
}

Node NodeOf(const Message& instruction) {
  return {instruction.Int(field::kId), instruction.Child(field::kShape)};
}

int64_t Builder::Instruction(std::string_view opcode, const Message& shape,
                             std::span<const int64_t> operands, Message fields) {
  const int64_t id = next_id_++;
  fields
      .Add(field::kName, Cat(opcode, ".c", id))  // unlike any name that XLA makes
      .Add(field::kOpcode, std::string(opcode))
      .Add(field::kShape, shape)
      .Add(field::kId, id)
      .AddAll(field::kOperandIds, operands);
  Append(std::move(fields));
  return id;
}

void Builder::Append(Message instruction) {
  if (instruction.Bytes(field::kOpcode) == "parameter") ++parameters_;
  instructions_.push_back(std::move(instruction));
}

void Builder::StandIn(const Message& original) {
  instructions_.back().Set(field::kId, original.Int(field::kId));
}

Node Builder::Emit(std::string_view opcode, Message shape, const std::vector<Node>& operands,
                   Message fields) {
  std::vector<int64_t> ids(operands.size());
  std::ranges::transform(operands, ids.begin(), &Node::id);
  const int64_t id = Instruction(opcode, shape, ids, std::move(fields));
  return {id, std::move(shape)};
}

Node Builder::Pair(const Node& first, const Node& second) {
  return Emit("tuple", TupleOf({first.shape, second.shape}), {first, second});
}

Node Builder::Element(const Node& tuple, size_t index) {
  std::vector<Message> shapes = tuple.shape.Children(shape::kTupleShapes);
  if (index >= shapes.size()) Refuse("malformed HLO: a tuple has no element ", index);
  return Emit("get-tuple-element", std::move(shapes[index]), {tuple},
              Message().Add(field::kTupleIndex, static_cast<int64_t>(index)));
}

Value Builder::Op(std::string_view opcode, TensorSpec spec, const Values& operands,
                  Message fields) {
  const int64_t id = Instruction(opcode, ArrayShape(spec), Ids(operands), std::move(fields));
  return {id, std::move(spec)};
}

Values Builder::TupleOp(std::string_view opcode, const std::vector<TensorSpec>& specs,
                        std::span<const int64_t> operands, Message fields) {
  const std::array tuple = {Instruction(opcode, TupleShape(specs), operands, std::move(fields))};
  Values elements;
  for (const TensorSpec& spec : specs) {
    const int64_t id = Instruction("get-tuple-element", ArrayShape(spec), tuple,
                                   Message().Add(field::kTupleIndex, std::ssize(elements)));
    elements.push_back({id, spec});
  }
  return elements;
}

Node Builder::Parameter(const Message& shape) {
  return Emit("parameter", shape, {}, Message().Add(field::kParameterNumber, parameters_));
}

int64_t Builder::Tuple(const Values& values, Message fields) {
  return Instruction("tuple", TupleShape(Specs(values)), Ids(values), std::move(fields));
}

Value Builder::Constant(int32_t value, Dims dims) {
  const TensorSpec spec{DType::kS32, std::move(dims)};
  Message content;
  content.Add(literal::kShape, ArrayShape(spec)).Add(literal::kS32s, value);
  return Op("constant", spec, {}, Message().Add(field::kLiteral, content));
}

Value Builder::Full(const TensorSpec& spec, int32_t value) {
  return Broadcast(Convert(Constant(value), spec.dtype), spec.dims);
}

Value Builder::Broadcast(const Value& value, Dims dims, const Dims& axes) {
  if (dims == value.spec.dims) return value;
  return Op("broadcast", {value.spec.dtype, std::move(dims)}, {value},
            Message().AddAll(field::kDimensions, axes));
}

Value Builder::Convert(const Value& value, DType dtype) {
  return dtype == value.spec.dtype ? value : Op("convert", {dtype, value.spec.dims}, {value});
}

Value Builder::Bitcast(const Value& value, DType dtype) {
  // XLA has no bitcast for predicates, which are 0 or 1 anyway.
  if (dtype == value.spec.dtype || dtype == DType::kBool || value.spec.dtype == DType::kBool) {
    return Convert(value, dtype);
  }
  // The parts of a wider element lie along one more axis.
  Dims dims = value.spec.dims;
  const size_t from = Info(value.spec.dtype).size;
  const size_t to = Info(dtype).size;
  if (from > to) dims.push_back(static_cast<int64_t>(from / to));
  if (from < to) dims.pop_back();
  return Op("bitcast-convert", {dtype, dims}, {value});
}

Value Builder::Reshape(const Value& value, Dims dims) {
  if (dims == value.spec.dims) return value;
  return Op("reshape", {value.spec.dtype, std::move(dims)}, {value});
}

Value Builder::Transpose(const Value& value, const Dims& order) {
  Dims dims;
  for (const int64_t axis : order) dims.push_back(value.spec.dims[axis]);
  return Op("transpose", {value.spec.dtype, dims}, {value},
            Message().AddAll(field::kDimensions, order));
}

Value Builder::Slice(const Value& value, size_t axis, int64_t start, int64_t size) {
  TensorSpec spec = value.spec;
  if (spec.dims[axis] == size) return value;
  spec.dims[axis] = size;
  Message fields;
  for (size_t i = 0; i < spec.dims.size(); ++i) {
    const int64_t first = i == axis ? start : 0;
    fields.Add(field::kSliceDimensions, Message()
                                            .Add(slice_dimensions::kStart, first)
                                            .Add(slice_dimensions::kLimit, first + spec.dims[i])
                                            .Add(slice_dimensions::kStride, 1));
  }
  return Op("slice", std::move(spec), {value}, std::move(fields));
}

Value Builder::Concatenate(const Values& values, size_t axis) {
  if (values.size() == 1) return values[0];
  TensorSpec spec = values[0].spec;
  spec.dims[axis] = 0;
  for (const Value& value : values) spec.dims[axis] += value.spec.dims[axis];
  return Op("concatenate", std::move(spec), values,
            Message().Add(field::kDimensions, static_cast<int64_t>(axis)));
}

Value Builder::Compare(const Value& left, const char* direction, const Value& right) {
  return Op("compare", {DType::kBool, left.spec.dims}, {left, right},
            Message().Add(field::kComparisonDirection, direction));
}

Value Builder::Select(const Value& mask, const Value& value, const Value& other) {
  Dims leading_axes;
  while (leading_axes.size() < mask.spec.dims.size()) {
    leading_axes.push_back(std::ssize(leading_axes));
  }
  return Op("select", value.spec, {Broadcast(mask, value.spec.dims, leading_axes), value, other});
}

Message Builder::Finish() {
  const int64_t id = next_id_++;
  return FinishAs(
      Message().Add(hlo_computation::kName, Cat(name_, ".c", id)).Add(hlo_computation::kId, id),
      NodeOf(instructions_.back()));
}

Message Builder::FinishAs(Message original, const Node& root) const {
  std::map<int64_t, Message> parameters;
  for (const Message& instruction : instructions_) {
    if (instruction.Bytes(field::kOpcode) != "parameter") continue;
    parameters[instruction.Int(field::kParameterNumber)] = instruction.Child(field::kShape);
  }
  Message signature;
  for (const auto& [number, shape] : parameters) {
    signature.Add(program_shape::kParameters, shape)
        .Add(program_shape::kParameterNames, Cat("p", number));
  }
  return original.Clear(hlo_computation::kInstructions)
      .AddAll(hlo_computation::kInstructions, instructions_)
      .Set(hlo_computation::kProgramShape, signature.Add(program_shape::kResult, root.shape))
      .Set(hlo_computation::kRootId, root.id);
}

std::string SerializeModule(const std::vector<Message>& computations) {
  const Message& entry = computations.back();
  const std::string name(entry.Bytes(hlo_computation::kName));
  return Message()
      .Add(hlo_module::kName, name)
      .Add(hlo_module::kEntryComputationName, name)
      .AddAll(hlo_module::kComputations, computations)
      .Add(hlo_module::kHostProgramShape, entry.Child(hlo_computation::kProgramShape))
      .Add(hlo_module::kId, entry.Int(hlo_computation::kId))
      .Add(hlo_module::kEntryComputationId, entry.Int(hlo_computation::kId))
      .Serialize();
}

}  // namespace xla_coll::hlo
