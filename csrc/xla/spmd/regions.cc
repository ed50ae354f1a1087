#include "xla/spmd/regions.h"

#include <algorithm>

#include "core/error.h"
#include "xla/hlo/schema.h"
#include "xla/hlo/shape.h"
#include "xla/rewrite/bare_collective.h"

namespace xla_coll::spmd {

namespace field = hlo::hlo_instruction;

Regions FindRegions(const hlo::Module& module) {
  Regions regions;
  // For each computation, whether each of its arguments is in a region.
  std::unordered_map<int64_t, std::vector<bool>> arguments;
  for (size_t index = module.computations.size(); index-- != 0;) {
    const hlo::Computation& computation = module.computations[index];
    const std::vector<bool> passed = arguments[computation.id()];
    std::unordered_set<int64_t>& in_region = regions[computation.id()];
    for (const hlo::Message& instruction : computation.instructions()) {
      const std::string_view opcode = instruction.Bytes(field::kOpcode);
      const std::string_view target = instruction.Bytes(field::kCustomCallTarget);
      const bool is_marked =
          instruction.Child(field::kSharding).Int(hlo::op_sharding::kType) == hlo::kManualSharding;
      std::vector<bool> operands;
      for (const int64_t id : instruction.Ints(field::kOperandIds)) {
        operands.push_back(in_region.contains(id));
      }
      bool is_inside = std::ranges::count(operands, true) != 0;
      if (opcode == "parameter") {
        const auto number = static_cast<size_t>(instruction.Int(field::kParameterNumber));
        is_inside = number < passed.size() && passed[number];
      }
      // The parameters of our own modules are marked, so each of their operands is checked.
      if (!is_inside && (opcode == "parameter" ? is_marked : rewrite::IsCollective(instruction))) {
        const std::string_view name = computation.header().Bytes(hlo::hlo_computation::kName);
        Refuse(opcode == "parameter" ? name.substr(0, name.find('.')) : opcode, ": ",
               kOutsideRegion);
      }
      if (is_marked || target == "SPMDFullToShardShape" ||
          (is_inside && target != "SPMDShardToFullShape")) {
        in_region.insert(instruction.Int(field::kId));
      }
      // Loops and conditionals pass one tuple, which counts as inside if any part of it is.
      if (opcode != "call") operands = {is_inside};
      for (const int64_t callee : instruction.Ints(field::kCalledComputationIds)) {
        const auto [known, is_first] = arguments.try_emplace(callee, operands);
        for (size_t i = 0; !is_first && i < std::min(operands.size(), known->second.size()); ++i) {
          known->second[i] = known->second[i] && operands[i];
        }
      }
    }
  }
  return regions;
}

std::vector<bool> CheckRegions(const hlo::Module& module) {
  if (module.computations.empty()) return {};  // torch_xla had nothing to compute
  const std::unordered_set<int64_t> in_region = FindRegions(module)[module.entry_id()];
  std::vector<bool> results;
  for (const int64_t id : module.entry().root().Ints(field::kOperandIds)) {
    results.push_back(in_region.contains(id));
  }
  return results;
}

}  // namespace xla_coll::spmd
