// Lets a tensor subclass meet a plain XLA tensor in one op.
//
// An XLA tensor is a functional wrapper. Functionalization comes before a subclass's
// __torch_dispatch__ and wraps whatever that returns, so the result would hide its class.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace xla_coll::pytorch {

// Returns what the op should take in place of `plain`.
using AdoptOperand = std::function<at::Tensor(const at::Tensor& plain, const at::Tensor& subclass)>;

// Has these ops of aten, named as in "mul.Tensor", pass such operands through `adopt` before
// autograd sees them. Calls without a subclass or a dispatch mode do not come this way. Call it
// once.
void AdoptMixedOperands(const std::vector<std::string>& ops, AdoptOperand adopt);

}  // namespace xla_coll::pytorch
