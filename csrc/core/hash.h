#pragma once

#include <cstdint>

#include "core/call.h"

namespace xla_coll {

// A 64-bit hash that is the same in every process and on every host.
class Hash {
 public:
  template <typename Number>
  Hash& Add(Number value) {
    state_ = (state_ ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15U;
    state_ ^= state_ >> 29;
    return *this;
  }

  template <typename Range>
  Hash& AddAll(const Range& items) {
    Add(items.size());
    for (const auto& item : items) Add(item);
    return *this;
  }

  Hash& Add(const TensorSpec& spec) { return Add(spec.dtype).AddAll(spec.dims); }
  Hash& Add(const Call& call) {
    Add(call.kind).Add(call.size).Add(call.reduction).Add(call.peer).Add(call.tag);
    Add(call.split_dim).Add(call.concat_dim).AddAll(call.sources).AddAll(call.targets);
    return AddAll(call.inputs).AddAll(call.like).Add(call.is_lenient);
  }

  uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 0x243F6A8885A308D3U;
};

}  // namespace xla_coll
