// Adapts torch.distributed's calls to our collectives. Those calls take lists with a tensor for
// each rank, stacked outputs and uneven sizes, where a collective takes one tensor with a part for
// each.
//
// torch.compile traces through this code, so that a rank that compiles makes the same calls as one
// that does not. Sizes may therefore be symbolic.
#pragma once

#include "torch/host/staging.h"
#include "torch/ops/checks.h"

namespace xla_coll::pytorch {

using Sizes = std::vector<c10::SymInt>;

// Whether a compiler is running this code on fake tensors, which have no data and no addresses.
bool IsTracing();

// One collective, and the copies between its tensors and the caller's.
struct AdaptedCall {
  Call call;  // without its size and its tensors, which Describe adds
  Tensors inputs;
  Tensors outputs;  // none on a rank that gets no results
  Staging staging;
};

// Adapts the calls of one rank. Throws ArgumentError, starting with `op`.
class CallAdapter {
 public:
  CallAdapter(const char* op, GroupRank rank, int size) : op_(op), rank_(rank), size_(size) {}

  AdaptedCall AllGatherList(const Tensors& outputs, const at::Tensor& input) const;
  // `lists[rank][i]` gets that rank's `inputs[i]`.
  AdaptedCall AllGatherLists(const std::vector<Tensors>& lists, const Tensors& inputs) const;
  AdaptedCall AllGatherInto(const Tensors& outputs, const Tensors& inputs) const;
  AdaptedCall Gather(const Tensors& outputs, const at::Tensor& input, GroupRank root) const;

  AdaptedCall ReduceScatterList(const at::Tensor& output, const Tensors& inputs,
                                Reduction op) const;
  AdaptedCall ReduceScatterFrom(const Tensors& outputs, const Tensors& inputs, Reduction op) const;
  AdaptedCall Scatter(const at::Tensor& output, const Tensors& inputs, GroupRank root) const;

  AdaptedCall AllToAllSingle(const at::Tensor& output, const at::Tensor& input,
                             const Sizes& output_splits, const Sizes& input_splits) const;

 private:
  void CheckList(const Tensors& list, const char* name, const at::Tensor& model,
                 bool same_shape) const;
  void CheckWhole(const Tensors& wholes, const char* whole, const Tensors& parts,
                  const char* part) const;
  Sizes Splits(const at::Tensor& tensor, const Sizes& splits, const char* name) const;
  // The shape of all ranks' tensors like `part`, concatenated.
  Sizes JoinedSizes(const at::Tensor& part) const;

  const char* op_;
  GroupRank rank_;
  int size_;
};

}  // namespace xla_coll::pytorch
