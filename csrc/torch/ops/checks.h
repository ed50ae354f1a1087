// From tensors to a checked Call. Everything here throws ArgumentError, starting with `op`.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "core/call.h"

namespace xla_coll::pytorch {

using Tensors = std::vector<at::Tensor>;

// Whether the results of a kind are shaped like tensors that the caller gives.
constexpr bool TakesLike(Kind kind) { return kind == Kind::kRecv || kind == Kind::kAllToAllUneven; }

// Refuses a host tensor whose elements lie outside its storage. The functions below do so too, so
// it is for a tensor that is only copied to or from those of a call.
void CheckMemory(std::string_view op, const char* name, const at::Tensor& tensor);

// Fills in the call's tensors, and validates it.
void Describe(Call& call, std::string_view op, const Tensors& inputs, const Tensors& like);

// Checks that `outputs` can take the results of a call that has been through Describe.
void CheckOutputs(const Call& call, std::string_view op, const Tensors& inputs,
                  const Tensors& outputs);

}  // namespace xla_coll::pytorch
