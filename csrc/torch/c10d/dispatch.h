// The way through PyTorch's c10d:: ops to our backend, for tensors that they do not expect.
//
// Their schemas do not say what they write. So PyTorch's fallbacks hand a backend a copy of any
// tensor that is not plain memory, and the result is lost.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace xla_coll::pytorch {

// Lets conjugate and negative views reach our backend as they are. Call it once.
void KeepLazyViews();

// The same for XLA tensors. Also launches our pending calls before a call of another backend of the
// same group, which may block while a peer waits for one of them. Call it once.
void RouteXlaTensors();

// A group with which an op's CPU kernel calls `backend`. That kernel does nothing else, so it can
// serve tensors of any kind.
c10::intrusive_ptr<c10d::ProcessGroup> ServedBy(const c10::intrusive_ptr<c10d::Backend>& backend);

}  // namespace xla_coll::pytorch
