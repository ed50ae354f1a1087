#include "torch/host/byte_range.h"

#include <ATen/core/Tensor.h>

namespace xla_coll::pytorch {

ByteRange RangeOf(const at::Tensor& tensor, uintptr_t begin) {
  if (tensor.is_contiguous()) return {begin, begin + tensor.nbytes()};  // as an empty one is
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return {begin, begin + (last + 1) * tensor.itemsize()};
}

ByteRange RangeOf(const at::Tensor& tensor) {
  return RangeOf(tensor, reinterpret_cast<uintptr_t>(tensor.const_data_ptr()));
}

ByteRanges::ByteRanges(std::span<const at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    const auto [begin, end] = RangeOf(tensor);
    begins_.push_back(begin);
    ends_.push_back(end);
  }
  std::ranges::sort(begins_);
  std::ranges::sort(ends_);
}

// Those that begin before its end, less those of them that have ended by its beginning.
size_t ByteRanges::CountIntersecting(ByteRange range) const {
  if (range.empty()) return 0;
  const auto begun = std::ranges::lower_bound(begins_, range.end) - begins_.begin();
  const auto ended = std::ranges::upper_bound(ends_, range.begin) - ends_.begin();
  return begun - ended;
}

// The i-th beginning and the i-th end need not be one tensor's, but such pairs cover the same
// bytes.
bool ByteRanges::Intersects(const ByteRanges& other) const {
  for (size_t i = 0; i < begins_.size(); ++i) {
    if (other.CountIntersecting({begins_[i], ends_[i]}) != 0) return true;
  }
  return false;
}

}  // namespace xla_coll::pytorch
