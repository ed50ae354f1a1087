#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace xla_coll::pytorch {

// Sums a sparse COO host tensor in place, as Gloo does for the gradients of sparse embeddings, by
// gathering everybody's entries. Blocks.
void SumSparse(c10d::Backend& backend, at::Tensor& tensor, const c10d::AllreduceOptions& options);

}  // namespace xla_coll::pytorch
