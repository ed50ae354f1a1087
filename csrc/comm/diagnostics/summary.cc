#include "comm/diagnostics/summary.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/hash.h"

namespace xla_coll::comm {
namespace {

uint64_t Signature(const Call& call, const std::vector<TensorSpec>& tensors) {
  Hash hash;
  if (!IsPointToPoint(call.kind)) {
    hash.Add(call.kind).Add(call.reduction).Add(call.peer).Add(call.tag);
    hash.AddAll(call.sources).AddAll(call.targets);
  }
  // Its shapes differ by design; Plan::balance checks them pair by pair.
  if (call.kind == Kind::kAllToAllUneven) return hash.value();
  // The capacity, which tells rows of [ranks, 1, 3] from those of [ranks, 3, 1].
  if (call.kind == Kind::kAllToAllRagged) hash.Add(tensors[0].dims[1]);
  for (const TensorSpec& tensor : tensors) hash.Add(TensorSignature(call, tensor));
  return hash.value();
}

}  // namespace

// It goes by the part that one rank gets, since parts of [3] join into [6] and those of [1,3] into
// [2,3]. An axis is known by the rows before it, to which dims of size 1 add nothing.
uint64_t TensorSignature(const Call& call, TensorSpec tensor) {
  const KindInfo& kind = Info(call.kind);
  Dims& dims = tensor.dims;
  Hash hash;
  if (kind.splits) {
    const size_t axis = Axis(call.split_dim, dims.size());
    dims[axis] /= call.size;
    hash.Add(Product(dims, 0, axis));
  }
  if (kind.concatenates) hash.Add(Product(dims, 0, Axis(call.concat_dim, dims.size())));
  return hash.Add(ComparedSpec(call, tensor)).value();
}

Summary Summarize(const Call& call) {
  const std::vector<TensorSpec>& tensors = call.kind == Kind::kRecv ? call.like : call.inputs;
  Summary summary{.signature = Signature(call, tensors),
                  .tensors = static_cast<uint32_t>(tensors.size()),
                  .peer = call.peer,
                  .tag = call.tag,
                  .kind = call.kind,
                  .reduction = call.reduction};
  for (const TensorSpec& tensor : tensors) summary.bytes += tensor.bytes();
  if (!tensors.empty()) {
    const Dims& dims = tensors[0].dims;
    summary.dtype = tensors[0].dtype;
    summary.rank = static_cast<uint8_t>(dims.size());
    std::copy_n(dims.begin(), std::min(dims.size(), summary.dims.size()), summary.dims.begin());
  }
  return summary;
}

std::ostream& operator<<(std::ostream& out, const Summary& summary) {
  const KindInfo& kind = Info(summary.kind);
  out << kind.name << '(';
  if (summary.tensors != 0) {
    const size_t shown = std::min<size_t>(summary.rank, summary.dims.size());
    out << Info(summary.dtype).name << '[' << Join(std::span(summary.dims).first(shown), ",")
        << (shown < summary.rank ? ",...]" : "]");
  }
  if (summary.tensors > 1) out << " and " << summary.tensors - 1 << " more";
  if (kind.reduces) out << ", op=" << Name(summary.reduction);
  if (kind.peer != nullptr) {
    out << ", " << kind.peer << '=' << (summary.peer == kAnySource ? "any" : Cat(summary.peer));
  }
  if (IsPointToPoint(summary.kind)) out << ", tag=" << summary.tag;
  return out << ')';
}

}  // namespace xla_coll::comm
