// The bytes that tensors span, and which of those spans intersect.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>
#include <span>

namespace at {
class Tensor;
}

namespace xla_coll::pytorch {

// From a tensor's first byte to after its last, gaps included. An empty one intersects nothing.
struct ByteRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool empty() const { return begin == end; }
  bool Intersects(ByteRange other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

// Of a tensor whose first element is at `begin`.
ByteRange RangeOf(const at::Tensor& tensor, uintptr_t begin);
// Of a tensor in host memory.
ByteRange RangeOf(const at::Tensor& tensor);

// The ranges of a list of host tensors. A query takes logarithmic time, however many of them
// intersect.
class ByteRanges {
 public:
  ByteRanges() = default;
  explicit ByteRanges(std::span<const at::Tensor> tensors);

  size_t CountIntersecting(ByteRange range) const;
  bool Intersects(const ByteRanges& other) const;

 private:
  // Each is sorted by itself.
  c10::SmallVector<uintptr_t, 4> begins_;
  c10::SmallVector<uintptr_t, 4> ends_;
};

}  // namespace xla_coll::pytorch
