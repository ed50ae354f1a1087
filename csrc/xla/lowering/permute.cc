// Permute, and send and recv, which are a permute with one pair.
#include "core/hash.h"
#include "xla/hlo/schema.h"
#include "xla/lowering/collectives.h"

namespace xla_coll::lowering {

Values Permute(Context& context, const Values& inputs, const std::vector<GroupRank>& sources,
               const std::vector<GroupRank>& targets) {
  hlo::Builder& builder = context.builder();
  hlo::Message pairs;
  for (const Dims& group : context.groups()) {
    for (size_t i = 0; i < sources.size(); ++i) {
      pairs.Add(hlo::hlo_instruction::kSourceTargetPairs,
                hlo::Message()
                    .Add(hlo::source_target::kSource, group[sources[i]])
                    .Add(hlo::source_target::kTarget, group[targets[i]]));
    }
  }
  // Packed flat, which also leaves the two ends no layout to disagree on.
  return context.PerDType(inputs, std::identity(), [&](Values operands) {
    for (Value& operand : operands) operand = builder.Flatten(operand);
    const Value received =
        OrderSingle(context, builder.Concatenate(operands, 0), [&](const Value& packed) {
          return builder.Op("collective-permute", packed.spec, {packed}, pairs);
        });
    int64_t start = 0;
    for (Value& operand : operands) {
      operand = builder.Slice(received, 0, start, operand.spec.dims[0]);
      start += operand.spec.dims[0];
    }
    return operands;
  });
}

// A device pairs sends with receives in their order, whatever their tags. So a header goes first,
// by which the receiver can tell that it got another message than the one it asked for.
Values Transfer(Context& context, const Call& call, const Values& values) {
  hlo::Builder& builder = context.builder();
  const bool receives = call.kind == Kind::kRecv;
  const std::vector sources = {receives ? call.peer : context.target().rank};
  const std::vector targets = {receives ? context.target().rank : call.peer};

  Hash hash = Hash().Add(call.tag);
  for (const Value& value : values) hash.Add(ComparedSpec(call, value.spec));
  const Value header = builder.Constant(static_cast<int32_t>(hash.value()), {1});
  const Value received = Permute(context, {header}, sources, targets)[0];
  if (receives) {
    SetTokenBit(context, hlo::kCrossedMessageBit, builder.Compare(received, "NE", header));
  }
  return Permute(context, values, sources, targets);
}

}  // namespace xla_coll::lowering
