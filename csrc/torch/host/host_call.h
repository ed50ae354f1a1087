#pragma once

#include <c10/util/SmallVector.h>

#include <optional>

#include "comm/queue/request.h"
#include "torch/host/staging.h"
#include "torch/ops/checks.h"

namespace xla_coll::pytorch {

// The request of a checked call on CPU tensors. The communicator works on the tensors where they
// lie; only those that are strided, or inputs that an output would overwrite too early, are copied.
class HostCall final : public comm::Request {
 public:
  // Without outputs, the results are dropped, which only a rank that gets none may ask for.
  HostCall(Call call, GroupRank rank, Tensors inputs, Tensors outputs, Staging staging = {},
           std::optional<Timeout> timeout = std::nullopt);

  Kind kind() const { return plan().call.kind; }
  // Those that the profiler shows.
  const Tensors& tensors() const { return inputs_.empty() ? outputs_ : inputs_; }

 private:
  // Neither frees a tensor of the caller's, which may need Python's lock.
  void Prepare() override;
  void Finish() override;
  void VisitUses(const UseVisitor& visit) const override;

  GroupRank rank_;
  Tensors inputs_;
  Tensors outputs_;
  Staging staging_;
  c10::SmallVector<at::Tensor, 1> results_;  // the outputs, or contiguous stand-ins for them
  Tensors copied_inputs_;
  c10::SmallVector<std::byte*, 4> addresses_;
};

}  // namespace xla_coll::pytorch
