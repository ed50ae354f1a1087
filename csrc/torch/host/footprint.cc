#include "torch/host/footprint.h"

#include <algorithm>

#include "torch/host/staging.h"

namespace xla_coll::pytorch {
namespace {

ByteRanges InHostMemory(std::vector<at::Tensor> tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !IsHostMemory(tensor); });
  return ByteRanges(tensors);
}

}  // namespace

Footprint::Footprint(const std::vector<at::Tensor>& read, const std::vector<at::Tensor>& written)
    : read_(InHostMemory(read)), written_(InHostMemory(written)) {}

bool Footprint::ConflictsWith(const Footprint& other) const {
  return written_.Intersects(other.read_) || written_.Intersects(other.written_) ||
         read_.Intersects(other.written_);
}

std::vector<at::Tensor> ProtectFromEarlierOutputs(std::vector<at::Tensor> inputs,
                                                  const std::vector<at::Tensor>& outputs) {
  // Other tensors have no addresses to compare, and in a graph a copy costs nothing.
  const bool on_host =
      std::ranges::all_of(inputs, IsHostMemory) && std::ranges::all_of(outputs, IsHostMemory);
  const ByteRanges written = InHostMemory(outputs);
  const auto meets_other_output = [&](size_t i) {
    const ByteRange input = RangeOf(inputs[i]);
    return written.CountIntersecting(input) > (input.Intersects(RangeOf(outputs.at(i))) ? 1U : 0U);
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!on_host || meets_other_output(i)) inputs[i] = inputs[i].clone();
  }
  return inputs;
}

}  // namespace xla_coll::pytorch
