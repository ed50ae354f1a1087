#pragma once

#include <cstdint>
#include <map>

#include "core/byte_range.h"

namespace xla_coll::comm {

// For each byte, the last of a series of numbered calls that used it.
class LastUses {
 public:
  // `number` must be at least that of every earlier use.
  void Add(ByteRange range, uint64_t number);
  // The highest number of any byte in the range, or 0.
  uint64_t Find(ByteRange range) const;
  void Clear() { runs_.clear(); }

 private:
  struct Run {
    uintptr_t begin;
    uint64_t number;
  };
  std::map<uintptr_t, Run> runs_;  // by end; they do not intersect
};

}  // namespace xla_coll::comm
