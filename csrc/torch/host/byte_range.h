// The bytes that tensors span, and which of those spans intersect.
#pragma once

#include <c10/util/SmallVector.h>

#include <span>
#include <vector>

#include "core/byte_range.h"

namespace at {
class Tensor;
}

namespace xla_coll::pytorch {

// From a tensor's first byte, which is at `begin`, to after its last, gaps included.
ByteRange RangeOf(const at::Tensor& tensor, uintptr_t begin);
// Of a tensor in host memory.
ByteRange RangeOf(const at::Tensor& tensor);

// The ranges of a list of host tensors. A query takes logarithmic time, however many of them
// intersect.
class ByteRanges {
 public:
  explicit ByteRanges(std::span<const at::Tensor> tensors);

  size_t CountIntersecting(ByteRange range) const;

 private:
  // Each is sorted by itself.
  c10::SmallVector<uintptr_t, 4> begins_;
  c10::SmallVector<uintptr_t, 4> ends_;
};

// For a list that runs as several calls, from first to last. Returns the inputs, with a copy in
// place of each that an output other than its own may overwrite.
std::vector<at::Tensor> ProtectFromEarlierOutputs(std::vector<at::Tensor> inputs,
                                                  const std::vector<at::Tensor>& outputs);

}  // namespace xla_coll::pytorch
