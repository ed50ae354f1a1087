// Cuts the computing of a stack of matrices into tasks for a pool of threads.
#pragma once

#include <cstdint>
#include <vector>

namespace xla_coll::dense {

struct Interval {
  int64_t start;
  int64_t size;
};

// A block of the result. Sums are never cut, so tiles need nothing from each other.
struct Tile {
  Interval matrices;
  Interval rows;
  Interval columns;
};

// Tiles of nearly equal work that cover `whole` once, where each element takes as long as `cost`
// multiplications.
// There are no more than `threads`, and fewer if waking a thread would cost more than it saves.
std::vector<Tile> Cut(const Tile& whole, int64_t cost, int64_t threads);

}  // namespace xla_coll::dense
