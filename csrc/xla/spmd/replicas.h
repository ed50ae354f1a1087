// Numbers by which processes compare the values that they should all hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/hash.h"
#include "core/ranks.h"

namespace xla_coll::spmd {

uint64_t HashBytes(std::span<const std::byte> bytes);

// One process's term of a sum over all processes, which is zero if replicas are equal.
//
// A process adds a hash of its values under its own rank, and subtracts one under its twin's. So
// the terms of a ring of twins cancel if all hold the same. Since balances add up, one number
// covers any number of tensors, however each is replicated.
class Balance {
 public:
  Balance() = default;
  // `tensor` tells this tensor from the others of a sum, and is the same in all processes.
  Balance(Hash tensor, uint64_t values, GlobalRank rank, GlobalRank twin);

  Balance& operator+=(Balance other) {
    value_ = (value_ + other.value_) % kPrime;
    return *this;
  }
  bool operator==(const Balance&) const = default;

 private:
  // Modulo a power of two, a term that a loop keeps doubling would vanish.
  static constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

  uint64_t value_ = 0;
};

}  // namespace xla_coll::spmd
