#include "xla/hlo/schema.h"
#include "xla/lowering/collectives.h"

namespace xla_coll::lowering {
namespace {

Values GatherAlong(Context& context, const Values& operands, size_t axis) {
  return OrderVariadic(context, operands, Dims(axis + 1, 1), [&](const Values& all) {
    std::vector<TensorSpec> results = hlo::Specs(all);
    for (TensorSpec& result : results) result.dims[axis] *= context.size();
    return context.Variadic("all-gather", results, all,
                            context.CollectiveFields().Add(hlo::hlo_instruction::kDimensions,
                                                           static_cast<int64_t>(axis)));
  });
}

}  // namespace

Values AllGather(Context& context, const Values& inputs, int64_t dim) {
  hlo::Builder& builder = context.builder();
  const Call call{
      .kind = Kind::kAllGather, .size = static_cast<int>(context.size()), .concat_dim = dim};
  const auto result_dims = [&](Dims dims) { return ResultDims(call, std::move(dims)); };
  return context.PerDType(inputs, result_dims, [&](const Values& originals) {
    Values operands;
    for (const Value& each : originals) {
      const bool flattens = context.needs_flat_arrays() || each.spec.dims.empty();
      operands.push_back(flattens ? builder.Flatten(each) : each);
    }
    if (!context.needs_flat_arrays()) {
      const size_t axis = AlignAxes(builder, operands, dim);
      return GatherAlong(context, operands, axis);
    }
    Values results = GatherAlong(context, operands, 0);
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] =
          JoinRows(builder, results[i], result_dims(originals[i].spec.dims), dim, context.size());
    }
    return results;
  });
}

}  // namespace xla_coll::lowering
