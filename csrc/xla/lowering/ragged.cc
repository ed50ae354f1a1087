// An all-to-all of the counts, and of the rows with zeros past each count.
//
// A rank with a count outside the capacity sends every rank the count -1, and rows of NaN or -1. So
// all of them learn of the mistake, and no result looks right before the host has raised it.
#include "xla/hlo/schema.h"
#include "xla/lowering/carrier.h"
#include "xla/lowering/collectives.h"

namespace xla_coll::lowering {
namespace {

Value Outside(hlo::Builder& builder, const Value& counts, int64_t capacity) {
  const auto most = static_cast<int32_t>(std::min<int64_t>(capacity, INT32_MAX));
  const Value below = builder.Compare(counts, "LT", builder.Full(counts.spec, 0));
  const Value above = builder.Compare(counts, "GT", builder.Full(counts.spec, most));
  return builder.Op("or", below.spec, {below, above});
}

// A scalar of a carrier type with all bits set.
Value Poison(hlo::Builder& builder, DType dtype) {
  const Value bits = builder.Constant(-1);
  const bool is_float = Info(dtype).category == Category::kFloat;
  return builder.Convert(is_float ? builder.Bitcast(bits, DType::kF32) : bits, dtype);
}

// Replaces the rows past each count, in `rows` of shape [ranks, capacity, ...].
Value KeepCounted(hlo::Builder& builder, const Value& rows, const Value& counts,
                  const Value& filler) {
  const Dims grid = {rows.spec.dims[0], rows.spec.dims[1]};
  const Value position = builder.Op("iota", {counts.spec.dtype, grid}, {},
                                    hlo::Message().Add(hlo::hlo_instruction::kDimensions, 1));
  const Value is_counted = builder.Compare(position, "LT", builder.Broadcast(counts, grid, {0}));
  return builder.Select(is_counted, rows, builder.Broadcast(filler, rows.spec.dims));
}

}  // namespace

Values AllToAllRagged(Context& context, const Call& call, const Value& rows, const Value& counts) {
  hlo::Builder& builder = context.builder();
  const Dims& dims = rows.spec.dims;
  const Value flat = builder.Reshape(rows, {dims[0], dims[1], Product(dims, 2)});
  const Value carried = ToCarrier(builder, flat, CarrierOf(call, flat.spec));

  const Value is_bad = context.Any(Outside(builder, counts, dims[1]));
  const TensorSpec narrow{DType::kS32, counts.spec.dims};
  const Value sent =
      builder.Select(is_bad, builder.Full(narrow, -1), builder.Convert(counts, narrow.dtype));
  const Value filler = builder.Mask(is_bad, Poison(builder, carried.spec.dtype));
  const Values results =
      AllToAll(context, {KeepCounted(builder, carried, sent, filler), sent}, 0, 0);

  SetTokenBit(context, hlo::kBadCountBit, Outside(builder, results[1], dims[1]));
  return {builder.Reshape(FromCarrier(builder, results[0], flat.spec), dims),
          builder.Convert(results[1], counts.spec.dtype)};
}

}  // namespace xla_coll::lowering
