// Every check of a Call that one rank can make by itself.
#include <algorithm>

#include "core/call.h"
#include "core/error.h"
#include "core/limits.h"

namespace xla_coll {
namespace {

bool Supports(Category category, Reduction reduction) {
  switch (category) {
    case Category::kBool:
      return reduction != Reduction::kAvg;
    case Category::kInteger:
      return true;
    case Category::kHalf:
    case Category::kFloat:
      return !IsBitwise(reduction);
    case Category::kComplex:
      return reduction <= Reduction::kProduct;
    case Category::kOpaque:
      return false;
  }
  return false;
}

class Validator {
 public:
  Validator(const Call& call, std::string_view op) : call_(call), op_(op) {}

  void Run() const {
    if (call_.size < 1 || call_.size > kMaxRanks) {
      Fail("the group has ", call_.size, " ranks; the limit is ", kMaxRanks);
    }
    CheckLimits(call_.inputs, "inputs");
    CheckLimits(call_.like, "outputs");
    CheckPeer();
    for (size_t i = 0; i < call_.inputs.size(); ++i) CheckInput(i);
    if (call_.kind == Kind::kPermute) CheckPairs();
    if (call_.kind == Kind::kAllToAllUneven) CheckUneven();
    if (call_.kind == Kind::kAllToAllRagged) CheckRagged();
  }

 private:
  template <typename... Parts>
  [[noreturn]] void Fail(const Parts&... parts) const {
    Refuse(op_, ": ", parts...);
  }

  void CheckLimits(const std::vector<TensorSpec>& tensors, const char* name) const {
    if (tensors.size() > kMaxTensorsPerCall) {
      Fail(name, " has ", tensors.size(), " tensors; the limit is ", kMaxTensorsPerCall);
    }
    // Floating point, and with empty dims counted as 1, so that no later product can overflow.
    double total = 0;
    for (const TensorSpec& tensor : tensors) {
      if (tensor.dims.size() > kMaxDims) Fail(name, " has a tensor of over ", kMaxDims, " dims");
      auto bytes = static_cast<double>(Info(tensor.dtype).size);
      for (const int64_t dim : tensor.dims) {
        if (dim < 0) Fail(name, " has a negative size");
        bytes *= static_cast<double>(std::max<int64_t>(dim, 1));
      }
      total += bytes;
    }
    if (total > static_cast<double>(kMaxBytesPerCall)) {
      Fail(name, " holds more than the limit of ", kMaxBytesPerCall >> 30, " GiB per call");
    }
  }

  void CheckRank(GroupRank rank, const char* name) const {
    if (rank < 0 || rank >= call_.size) {
      Fail(name, " is ", rank, ", but the group has ranks 0 to ", call_.size - 1);
    }
  }

  void CheckPeer() const {
    if (call_.kind == Kind::kRecv && call_.peer == kAnySource) return;
    const char* name = Info(call_.kind).peer;
    CheckRank(call_.peer, name != nullptr ? name : "peer");
  }

  void CheckDim(size_t index, int64_t dim, const char* name) const {
    const Dims& dims = call_.inputs[index].dims;
    const auto rank = std::max<int64_t>(std::ssize(dims), 1);
    if (dim < -rank || dim >= rank) {
      Fail(name, " is ", dim, ", but inputs[", index, "] has shape [", Join(dims), "]");
    }
  }

  void CheckInput(size_t index) const {
    const KindInfo& kind = Info(call_.kind);
    const TensorSpec& input = call_.inputs[index];
    if (kind.reduces && !Supports(Info(input.dtype).category, call_.reduction)) {
      Fail("op '", Name(call_.reduction), "' is not defined for inputs[", index, "] of dtype ",
           Info(input.dtype).name);
    }
    if (kind.concatenates) CheckDim(index, call_.concat_dim, kind.splits ? "concat_dim" : "dim");
    if (!kind.splits) return;
    if (input.dims.empty()) Fail("inputs[", index, "] is 0-d, so it has no dim to split");
    CheckDim(index, call_.split_dim, kind.concatenates ? "split_dim" : "dim");
    if (input.dims[Axis(call_.split_dim, input.dims.size())] % call_.size != 0) {
      Fail("inputs[", index, "] has shape [", Join(input.dims), "], whose dim ", call_.split_dim,
           " is not divisible by the group's ", call_.size, " ranks");
    }
  }

  void CheckPairs() const {
    if (call_.sources.size() != call_.targets.size()) {
      Fail("sources has ", call_.sources.size(), " ranks, but targets has ", call_.targets.size());
    }
    for (const auto& [ranks, name] :
         {std::pair{&call_.sources, "sources"}, std::pair{&call_.targets, "targets"}}) {
      std::vector<bool> seen(call_.size);
      for (const GroupRank rank : *ranks) {
        CheckRank(rank, Cat("an entry of ", name).c_str());
        if (seen[rank]) Fail(name, " names rank ", rank, " twice");
        seen[rank] = true;
      }
    }
  }

  void CheckUneven() const {
    for (const auto& [tensors, name] :
         {std::pair{&call_.inputs, "inputs"}, std::pair{&call_.like, "outputs"}}) {
      if (std::ssize(*tensors) != call_.size) {
        Fail(name, " has ", tensors->size(), " tensors, but needs one for each of the group's ",
             call_.size, " ranks");
      }
      for (size_t i = 0; i < tensors->size(); ++i) {
        if ((*tensors)[i].dtype != call_.inputs[0].dtype) {
          Fail(name, "[", i, "] has dtype ", Info((*tensors)[i].dtype).name, ", but inputs[0] has ",
               Info(call_.inputs[0].dtype).name);
        }
      }
    }
  }

  void CheckRagged() const {
    if (call_.inputs.size() != 2) Fail("inputs must be [rows, counts]");
    const TensorSpec& rows = call_.inputs[0];
    const TensorSpec& counts = call_.inputs[1];
    if (rows.dims.size() < 2 || rows.dims[0] != call_.size) {
      Fail("rows has shape [", Join(rows.dims), "], but needs [", call_.size, ", capacity, ...]");
    }
    if (counts.dims != Dims{call_.size} ||
        (counts.dtype != DType::kS32 && counts.dtype != DType::kS64)) {
      Fail("counts is ", counts, ", but needs to be int32 or int64 of shape [", call_.size, "]");
    }
  }

  const Call& call_;
  std::string_view op_;
};

}  // namespace

void Validate(const Call& call, std::string_view op) { Validator(call, op).Run(); }

}  // namespace xla_coll
