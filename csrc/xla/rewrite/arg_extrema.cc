#include "xla/rewrite/arg_extrema.h"

#include <algorithm>
#include <array>

#include "xla/hlo/builder.h"
#include "xla/hlo/module.h"
#include "xla/hlo/schema.h"

namespace xla_coll::rewrite {
namespace {

// How the names of the computations start that choose one of two such pairs.
constexpr std::array<std::string_view, 2> kChoosers = {"minmax_func", "MaxAndArgMaxComputation"};

// A chooser keeps its left pair if that is at least as extreme, and the lower index if they tie.
hlo::Computation PreferNan(const hlo::Computation& chooser, int64_t& next_id) {
  namespace field = hlo::hlo_instruction;
  hlo::Builder builder("", next_id);
  for (const hlo::Message& instruction : chooser.instructions()) {
    if (instruction.Bytes(field::kOpcode) != "compare") {
      builder.Append(instruction);
      continue;
    }
    const Dims ids = instruction.Ints(field::kOperandIds);
    const TensorSpec spec = hlo::ToSpec(chooser.Find(ids.at(0)).Child(field::kShape));
    const hlo::Value left{ids.at(0), spec};
    const hlo::Value right{ids.at(1), spec};
    const std::string direction(instruction.Bytes(field::kComparisonDirection));
    const hlo::Value plain = builder.Compare(left, direction.c_str(), right);
    hlo::Value by_nan = builder.Compare(left, "NE", left);
    if (direction == "EQ") {
      by_nan = builder.Op("and", plain.spec, {by_nan, builder.Compare(right, "NE", right)});
    }
    builder.Op("or", plain.spec, {plain, by_nan});
    builder.StandIn(instruction);
  }
  return hlo::Computation(builder.FinishAs(chooser.header(), hlo::NodeOf(chooser.root())));
}

}  // namespace

std::string PreferNanInArgExtrema(std::string_view module) {
  const auto is_mentioned = [&](auto name) { return module.find(name) != std::string_view::npos; };
  if (std::ranges::none_of(kChoosers, is_mentioned)) return std::string(module);
  hlo::Module parsed = hlo::Module::Parse(module);
  for (hlo::Computation& computation : parsed.computations) {
    const std::string_view name = computation.header().Bytes(hlo::hlo_computation::kName);
    if (std::ranges::any_of(kChoosers, [&](auto start) { return name.starts_with(start); })) {
      computation = PreferNan(computation, parsed.next_id);
    }
  }
  return parsed.Serialize();
}

}  // namespace xla_coll::rewrite
