#pragma once

#include <algorithm>
#include <cstdint>

namespace xla_coll {

// Addresses from `begin` up to `end`. An empty range intersects nothing.
struct ByteRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool empty() const { return begin == end; }
  bool Intersects(ByteRange other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

}  // namespace xla_coll
