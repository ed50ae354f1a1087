// How the operands and results of a partitioned graph lie on the devices, as one process sees it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/ranks.h"
#include "xla/hlo/module.h"

namespace xla_coll::spmd {

struct Operand {
  std::string shape;  // of the whole tensor, as in "float32[4,8]"
  bool is_sharded = false;
  // The processes that hold the same part of a tensor form a ring, and this is the next in ours.
  // There is none if no other process holds our part.
  std::optional<GlobalRank> twin;
};

struct Result {
  bool is_sharded = false;
  // Whether its replicas are compared by their bytes, and not by how they were computed.
  bool needs_hashing = false;
  // The operands that it is computed from. Empty if the graph communicates.
  std::vector<uint32_t> sources;
};

struct Signature {
  uint64_t fingerprint = 0;
  std::string description;
  GlobalRank rank{};
  bool communicates = false;
  std::vector<Operand> operands;
  std::vector<Result> results;
};

// Fills in the fields from `communicates` on, which are known once XLA has partitioned the module.
// `module` is the whole one, and `output_sharding` the OpSharding that XLA chose for its result.
void CompleteSignature(Signature& signature, const hlo::Module& module,
                       const hlo::Message& output_sharding, bool communicates, int world_size);

}  // namespace xla_coll::spmd
