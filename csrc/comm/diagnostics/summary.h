// A call in a fixed number of bytes, cheap enough to record and to send along every time.
#pragma once

#include <array>
#include <cstdint>
#include <ostream>

#include "core/call.h"

namespace xla_coll::comm {

struct Summary {
  // Equal on all ranks exactly when their calls fit together, and for a send and its receive.
  uint64_t signature = 0;
  uint64_t bytes = 0;
  uint32_t tensors = 0;
  GroupRank peer = 0;
  int32_t tag = 0;
  Kind kind = Kind::kBarrier;
  Reduction reduction = Reduction::kSum;
  // The first tensor, with as many of its dims as fit.
  DType dtype = DType::kF32;
  uint8_t rank = 0;
  std::array<int64_t, 6> dims{};
};

Summary Summarize(const Call& call);

// What one of the call's tensors adds to its signature.
uint64_t TensorSignature(const Call& call, TensorSpec tensor);

// Prints as all_reduce(float32[4,5] and 2 more, op=sum).
std::ostream& operator<<(std::ostream& out, const Summary& summary);

}  // namespace xla_coll::comm
