#include "xla/spmd/replicas.h"

#include <array>
#include <cstring>

namespace xla_coll::spmd {

uint64_t HashBytes(std::span<const std::byte> bytes) {
  // Independent lanes, so that no multiplication waits for the one before it.
  std::array<Hash, 8> lanes;
  constexpr size_t kStride = lanes.size() * sizeof(uint64_t);
  for (; bytes.size() >= kStride; bytes = bytes.subspan(kStride)) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, &bytes[lane * sizeof(word)], sizeof(word));
      lanes[lane].Add(word);
    }
  }
  Hash hash;
  for (const Hash& lane : lanes) hash.Add(lane.value());
  return hash.AddAll(bytes).value();
}

Balance::Balance(Hash tensor, uint64_t values, GlobalRank rank, GlobalRank twin) {
  tensor.Add(values);
  const auto under = [&](GlobalRank name) {
    return Hash(tensor).Add(name).Add(0).value() % kPrime;
  };
  value_ = (under(rank) + kPrime - under(twin)) % kPrime;
}

}  // namespace xla_coll::spmd
