// Which host memory a call uses. A tensor counts from its first byte to its last, gaps included.
#pragma once

#include <vector>

#include "torch/host/byte_range.h"

namespace xla_coll::pytorch {

class Footprint {
 public:
  Footprint() = default;
  Footprint(const std::vector<at::Tensor>& read, const std::vector<at::Tensor>& written);

  // Whether the order of the two calls matters: one writes what the other reads or writes.
  bool ConflictsWith(const Footprint& other) const;

 private:
  ByteRanges read_;
  ByteRanges written_;
};

// For a list that runs as several calls, from first to last. Returns the inputs, with a copy in
// place of each that an output other than its own may overwrite.
std::vector<at::Tensor> ProtectFromEarlierOutputs(std::vector<at::Tensor> inputs,
                                                  const std::vector<at::Tensor>& outputs);

}  // namespace xla_coll::pytorch
