// Makes argmax, argmin and cummax take a NaN for the extreme, as PyTorch does.
//
// torch_xla reduces pairs of a value and its index with plain comparisons. Those are false for a
// NaN, so it is dropped, and the largest value before it along with it.
#pragma once

#include <string>
#include <string_view>

namespace xla_coll::rewrite {

// Modules are serialized HloModuleProtos.
std::string PreferNanInArgExtrema(std::string_view module);

}  // namespace xla_coll::rewrite
