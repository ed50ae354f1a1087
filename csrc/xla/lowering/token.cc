#include "xla/lowering/token.h"

#include "xla/lowering/context.h"

namespace xla_coll::lowering {
namespace {

Value FirstElement(hlo::Builder& builder, Value value) {
  for (size_t axis = 0; axis < value.spec.dims.size(); ++axis) {
    value = builder.Slice(value, axis, 0, 1);
  }
  return value;
}

// Sets the token's lowest bit if any element of `witness` is not zero.
void MakeTokenDependOn(Context& context, Value witness) {
  hlo::Builder& builder = context.builder();
  const TensorSpec spec = witness.spec;
  if (IsComplex(spec.dtype))
    witness = builder.Op("real", {RealType(spec.dtype), spec.dims}, {witness});
  SetTokenBit(context, 1, builder.Convert(witness, DType::kBool));
}

}  // namespace

void SetTokenBit(Context& context, int32_t bit, const Value& predicate) {
  hlo::Builder& builder = context.builder();
  Value& token = context.token();
  const Value value = builder.Mask(context.Any(predicate), builder.Full(token.spec, bit));
  token = builder.Op("or", token.spec, {token, value});
}

Values OrderVariadic(Context& context, Values operands, const Dims& dims,
                     const std::function<Values(const Values&)>& emit) {
  if (context.is_manual()) {
    for (Value& operand : operands) operand = emit({operand})[0];
    return operands;
  }
  hlo::Builder& builder = context.builder();
  const Value token = builder.Convert(builder.Reshape(context.token(), {}), operands[0].spec.dtype);
  operands.push_back(builder.Broadcast(token, dims));
  Values results = emit(operands);
  MakeTokenDependOn(context, results.back());
  results.pop_back();
  return results;
}

Value OrderSingle(Context& context, const Value& operand,
                  const std::function<Value(const Value&)>& emit) {
  if (context.is_manual()) return emit(operand);
  hlo::Builder& builder = context.builder();
  Values update = {operand, Opaque(context, FirstElement(builder, operand))};
  update.insert(update.end(), operand.spec.dims.size(), builder.Constant(0));
  Value result = emit(builder.Op("dynamic-update-slice", operand.spec, update));
  MakeTokenDependOn(context, FirstElement(builder, result));
  return result;
}

Value Opaque(Context& context, const Value& value) {
  hlo::Builder& builder = context.builder();
  const Value always =
      builder.Compare(builder.Reshape(context.token(), {}), "GE", builder.Constant(0));
  // Not zero as the alternative, since the value may be a constant zero too.
  const Value token = builder.Convert(builder.Reshape(context.token(), {}), value.spec.dtype);
  return builder.Select(always, value, builder.Broadcast(token, value.spec.dims));
}

}  // namespace xla_coll::lowering
