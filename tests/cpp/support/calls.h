// Valid calls to test with.
#pragma once

#include <array>

#include "core/call.h"
#include "support/numbers.h"

namespace xla_coll::test {

// Those in which every rank of the group takes part, and that move data.
inline constexpr std::array kCollectives = {
    Kind::kAllGather, Kind::kReduceScatter,  Kind::kAllToAll,      Kind::kAllReduce,
    Kind::kBroadcast, Kind::kReduce,         Kind::kGather,        Kind::kScatter,
    Kind::kPermute,   Kind::kAllToAllUneven, Kind::kAllToAllRagged};

inline TensorSpec F32(Dims dims) { return {DType::kF32, std::move(dims)}; }

bool IsDefined(Reduction reduction, DType dtype);

// A list of mixed dtypes and shapes, with 0-d and empty tensors now and then. Together they take
// at least `bytes`, and not much more.
Call RandomCall(Kind kind, int size, Random& random, int64_t bytes = 0);

}  // namespace xla_coll::test
