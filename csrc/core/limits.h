// The stated limits. Input past them is refused; docs/settings.md lists them for users.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xla_coll {

inline constexpr int kMaxRanks = 1024;
inline constexpr size_t kMaxTensorsPerCall = 65536;
inline constexpr size_t kMaxDims = 64;
inline constexpr int64_t kMaxBytesPerCall = int64_t{1} << 40;
// How deep the plugin lets HLO computations call each other.
inline constexpr int kMaxModuleNesting = 256;

}  // namespace xla_coll
