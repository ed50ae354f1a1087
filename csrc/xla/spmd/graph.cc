#include "xla/spmd/graph.h"

#include <unordered_map>

#include "core/error.h"
#include "core/hash.h"
#include "xla/hlo/schema.h"
#include "xla/hlo/shape.h"

namespace xla_coll::spmd {

using hlo::Computation;
using hlo::Message;
namespace field = hlo::hlo_instruction;

uint64_t Fingerprint(const hlo::Module& module) {
  std::unordered_map<int64_t, uint64_t> callees;  // the hash of each computation, by id
  for (const Computation& computation : module.computations) {
    std::unordered_map<int64_t, size_t> positions;
    Hash hash;
    for (Message instruction : computation.instructions()) {
      for (const int64_t id : instruction.Ints(field::kOperandIds)) hash.Add(positions[id]);
      for (const int64_t id : instruction.Ints(field::kCalledComputationIds)) hash.Add(callees[id]);
      positions.emplace(instruction.Int(field::kId), positions.size());
      // Frontend attributes are a map, which has no fixed order.
      for (const int incidental :
           {field::kName, field::kId, field::kOperandIds, field::kCalledComputationIds,
            field::kControlPredecessorIds, field::kMetadata, field::kFrontendAttributes}) {
        instruction.Clear(incidental);
      }
      hash.AddAll(instruction.Serialize());
    }
    callees[computation.id()] = hash.Add(positions[computation.root().Int(field::kId)]).value();
  }
  return callees[module.entry_id()];
}

bool IsRead(const hlo::Module& module) {
  return module.header.Bytes(hlo::hlo_module::kName).starts_with("ReplicateShardedData");
}

std::string Describe(const hlo::Module& module) {
  const Computation& entry = module.entry();
  const Message result = entry.root().Child(field::kShape);
  if (IsRead(module)) return Cat("a read of a sharded ", hlo::ToSpec(result));
  const size_t results = result.Children(hlo::shape::kTupleShapes).size();
  return Cat("a graph of ", entry.instructions().size(), " instructions with ", results,
             results == 1 ? " result" : " results");
}

}  // namespace xla_coll::spmd
