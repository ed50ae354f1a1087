// Finds the manually sharded regions of a module: all that is computed from the shards which
// xs.enable_manual_sharding gives, up to xs.disable_manual_sharding.
#pragma once

#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "xla/hlo/module.h"

namespace xla_coll::spmd {

inline constexpr std::string_view kOutsideRegion =
    "in SPMD mode a collective needs the shards that xs.enable_manual_sharding gives, but an "
    "operand is a whole tensor. XLA itself communicates for those";

// For the id of each computation, those of its instructions that are in a region.
using Regions = std::unordered_map<int64_t, std::unordered_set<int64_t>>;

// Throws ArgumentError if a collective has an operand from outside, for which XLA's partitioner
// would abort the process.
Regions FindRegions(const hlo::Module& module);

// Whether each element of the module's result is in a region. Throws as FindRegions does.
std::vector<bool> CheckRegions(const hlo::Module& module);

}  // namespace xla_coll::spmd
