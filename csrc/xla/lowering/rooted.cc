// XLA has no portable instruction with a root. Broadcast and scatter become integer sums to which
// the other ranks contribute zero bits, so that NaN payloads and -0.0 arrive as sent, and nothing
// in a receiver's buffer matters. Where that would not be exact, they only move data.
#include "xla/lowering/collectives.h"

namespace xla_coll::lowering {
namespace {

// TPUs give no access to the bits of a float64.
bool CanSumBits(const Context& context, DType dtype) {
  return dtype != DType::kF64 && !context.target().reduces_in_float32;
}

Values SumRootBits(Context& context, Values values, GroupRank root,
                   const std::function<Values(const Values&)>& sum) {
  hlo::Builder& builder = context.builder();
  const DType dtype = values[0].spec.dtype;
  for (Value& value : values) value = builder.Bitcast(value, Info(dtype).bits);
  values = sum(KeepOnRoot(context, std::move(values), root));
  for (Value& value : values) value = builder.Bitcast(value, dtype);
  return values;
}

// In each step, every rank that has the values sends them to one that has not.
Values BroadcastByDoubling(Context& context, Values values, GroupRank root) {
  hlo::Builder& builder = context.builder();
  const auto size = static_cast<int>(context.size());
  for (int holders = 1; holders < size; holders *= 2) {
    std::vector<GroupRank> sources;
    std::vector<GroupRank> targets;
    for (int holder = 0; holder < holders && holders + holder < size; ++holder) {
      sources.push_back((root + holder) % size);
      targets.push_back((root + holders + holder) % size);
    }
    const Values received = Permute(context, values, sources, targets);
    const Value is_target = context.IsAnyOf(targets);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = builder.Select(is_target, received[i], values[i]);
    }
  }
  return values;
}

Values ScatterByAllToAll(Context& context, const Values& inputs, GroupRank root, int64_t dim) {
  Values values = AllToAll(context, inputs, dim, dim);
  for (Value& value : values) {
    const size_t axis = Axis(dim, value.spec.dims.size());
    const int64_t part = value.spec.dims[axis] / context.size();
    value = context.builder().Slice(value, axis, root * part, part);
  }
  return values;
}

}  // namespace

Values KeepOnRoot(Context& context, Values values, GroupRank root) {
  const Value is_root = context.IsAnyOf({root});
  for (Value& value : values) value = context.builder().Mask(is_root, value);
  return values;
}

Values Broadcast(Context& context, const Values& inputs, GroupRank root) {
  return context.PerDType(inputs, std::identity(), [&](const Values& operands) {
    if (!CanSumBits(context, operands[0].spec.dtype)) {
      return BroadcastByDoubling(context, operands, root);
    }
    return SumRootBits(context, operands, root, [&](const Values& bits) {
      return AllReduce(context, bits, Reduction::kSum);
    });
  });
}

Values Scatter(Context& context, const Values& inputs, GroupRank root, int64_t dim) {
  const Call call{
      .kind = Kind::kScatter, .size = static_cast<int>(context.size()), .split_dim = dim};
  const auto result_dims = [&](Dims dims) { return ResultDims(call, std::move(dims)); };
  return context.PerDType(inputs, result_dims, [&](const Values& operands) {
    if (!CanSumBits(context, operands[0].spec.dtype)) {
      return ScatterByAllToAll(context, operands, root, dim);
    }
    return SumRootBits(context, operands, root, [&](const Values& bits) {
      return ReduceScatter(context, bits, Reduction::kSum, dim);
    });
  });
}

}  // namespace xla_coll::lowering
