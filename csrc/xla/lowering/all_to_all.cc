// XLA's all-to-all takes one array, so a list is packed into one with a row for each rank.
#include <algorithm>

#include "xla/hlo/schema.h"
#include "xla/lowering/collectives.h"

namespace xla_coll::lowering {
namespace {

namespace field = hlo::hlo_instruction;

// The form with an operand for each rank, which is the only one that XLA can pin.
Value ExchangePinned(Context& context, const Value& flat) {
  hlo::Builder& builder = context.builder();
  const int64_t width = flat.spec.dims[0] / context.size();
  Values rows;
  for (int64_t rank = 0; rank < context.size(); ++rank) {
    rows.push_back(builder.Slice(flat, 0, rank * width, width));
  }
  return builder.Concatenate(
      builder.TupleOp("all-to-all", hlo::Specs(rows), hlo::Ids(rows), context.CollectiveFields()),
      0);
}

Value ExchangeRows(Context& context, const Value& rows) {
  hlo::Builder& builder = context.builder();
  const auto exchange = [&](const Value& flat) {
    if (context.is_pinned()) return ExchangePinned(context, flat);
    return builder.Op("all-to-all", flat.spec, {flat},
                      context.CollectiveFields().Add(field::kDimensions, 0));
  };
  return builder.Reshape(OrderSingle(context, builder.Flatten(rows), exchange), rows.spec.dims);
}

}  // namespace

Values AllToAll(Context& context, const Values& inputs, int64_t split_dim, int64_t concat_dim) {
  hlo::Builder& builder = context.builder();
  const int64_t ranks = context.size();
  const Call call{.kind = Kind::kAllToAll,
                  .size = static_cast<int>(ranks),
                  .split_dim = split_dim,
                  .concat_dim = concat_dim};
  const auto result_dims = [&](Dims dims) { return ResultDims(call, std::move(dims)); };
  return context.PerDType(inputs, result_dims, [&](const Values& operands) {
    Values columns;
    for (const Value& operand : operands) {
      columns.push_back(SplitIntoRows(builder, operand, split_dim, ranks));
    }
    const Value received = ExchangeRows(context, builder.Concatenate(columns, 1));

    Values results;
    int64_t start = 0;
    for (const Value& operand : operands) {
      const Dims dims = result_dims(operand.spec.dims);
      const int64_t width = Product(dims) / ranks;
      const Value rows = builder.Slice(received, 1, start, width);
      results.push_back(JoinRows(builder, rows, dims, concat_dim, ranks));
      start += width;
    }
    return results;
  });
}

Values AllToAllUneven(Context& context, const Values& inputs, const std::vector<TensorSpec>& like) {
  hlo::Builder& builder = context.builder();
  const auto element_bytes = static_cast<int64_t>(Info(like[0].dtype).size);
  int64_t capacity = std::max<int64_t>(context.target().capacity / element_bytes, 1);
  for (size_t i = 0; i < inputs.size(); ++i) {
    capacity = std::max({capacity, Product(inputs[i].spec.dims), Product(like[i].dims)});
  }
  Values rows;
  for (const Value& input : inputs) {
    const int64_t count = Product(input.spec.dims);
    const Value padding = builder.Full({input.spec.dtype, {1, capacity - count}}, 0);
    rows.push_back(builder.Concatenate({builder.Reshape(input, {1, count}), padding}, 1));
  }
  const Value received = ExchangeRows(context, builder.Concatenate(rows, 0));
  Values results;
  for (const TensorSpec& result : like) {
    const Value row = builder.Slice(received, 0, std::ssize(results), 1);
    results.push_back(builder.Reshape(builder.Slice(row, 1, 0, Product(result.dims)), result.dims));
  }
  return results;
}

}  // namespace xla_coll::lowering
