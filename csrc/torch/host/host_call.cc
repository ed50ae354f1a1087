#include "torch/host/host_call.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include "torch/host/byte_range.h"
#include "torch/profiling.h"

namespace xla_coll::pytorch {
namespace {

bool IsPlain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

std::byte* Address(const at::Tensor& tensor) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): inputs and results share one table
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

// Whether the smaller of an input and its result is exactly this rank's own part of the larger.
bool IsInPlace(const Call& call, GroupRank rank, const at::Tensor& input,
               const at::Tensor& result) {
  const KindInfo& kind = Info(call.kind);
  if (TakesLike(call.kind) || call.kind == Kind::kAllToAllRagged) return false;
  if (kind.splits && kind.concatenates) return false;
  if (!kind.splits && !kind.concatenates) return Address(input) == Address(result);
  const at::Tensor& whole = kind.splits ? input : result;
  const at::Tensor& part = kind.splits ? result : input;
  const Dims dims = whole.sizes().vec();
  const size_t axis = Axis(kind.splits ? call.split_dim : call.concat_dim, dims.size());
  return Product(dims, 0, axis) == 1 && Address(part) == Address(whole) + part.nbytes() * rank;
}

}  // namespace

HostCall::HostCall(Call call, GroupRank rank, Tensors inputs, Tensors outputs)
    : rank_(rank),
      plan_(comm::SharedPlan(std::move(call), rank)),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      buffers_(inputs_.size()) {
  for (const at::Tensor& output : outputs_) {
    results_.push_back(IsPlain(output) ? output : at::empty(output.sizes(), output.options()));
    buffers_.push_back(static_cast<std::byte*>(results_.back().mutable_data_ptr()));
  }
}

void HostCall::StageInputs() {
  const ByteRanges written(results_);
  const auto is_overwritten = [&](size_t i) {
    const ByteRange input = RangeOf(inputs_[i]);
    const size_t writers = written.CountIntersecting(input);
    if (writers != 1) return writers != 0;
    return i >= results_.size() || !input.Intersects(RangeOf(results_[i])) ||
           !IsInPlace(plan_->call, rank_, inputs_[i], results_[i]);
  };
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!IsPlain(inputs_[i]) || is_overwritten(i)) {
      const c10::InferenceMode without_autograd;
      inputs_[i] = at::empty(inputs_[i].sizes(), inputs_[i].options()).copy_(inputs_[i]);
    }
    buffers_[i] = Address(inputs_[i]);
  }
}

void HostCall::Run(comm::Communicator& communicator,
                   std::optional<comm::Communicator::Timeout> timeout) {
  XLA_COLL_PROFILE(plan_->call.kind, inputs_.empty() ? outputs_ : inputs_);
  if (ReadsInputs(plan_->call, rank_)) StageInputs();
  communicator.Run(comm::ChannelId::kHost, plan_, buffers_, timeout);
  Finish();
}

void HostCall::Finish() {
  const bool written = WritesResults(plan_->call, rank_);
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (written && results_[i].is_same(outputs_[i])) continue;
    // This also lets a thread of ours write tensors that were made in inference mode.
    const c10::InferenceMode without_autograd;
    const at::AutoDispatchBelowADInplaceOrView without_version_bump;
    written ? outputs_[i].copy_(results_[i]) : outputs_[i].zero_();
  }
}

}  // namespace xla_coll::pytorch
