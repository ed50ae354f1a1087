// One collective call, described without its data. The lowering turns a Call into HLO, the
// communicator turns it into copies, and ranks compare theirs to find mistakes.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/ranks.h"

namespace xla_coll {

enum class Kind : uint8_t {
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kAllReduce,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kPermute,
  kAllToAllUneven,
  kAllToAllRagged,
  kSend,
  kRecv,
  kBarrier,
};

enum class Reduction : uint8_t { kSum, kAvg, kProduct, kMin, kMax, kBand, kBor, kBxor };

// What a kind does with the fields of a Call.
struct KindInfo {
  std::string_view name;
  bool reduces = false;
  bool splits = false;         // cuts `dim` into one part per rank
  bool concatenates = false;   // joins one part per rank
  const char* peer = nullptr;  // the name of Call::peer for users, if it has one
};

const KindInfo& Info(Kind kind);
std::string_view Name(Reduction reduction);
std::optional<Kind> FindKind(std::string_view name);
std::optional<Reduction> FindReduction(std::string_view name);
constexpr bool IsPointToPoint(Kind kind) { return kind == Kind::kSend || kind == Kind::kRecv; }
constexpr bool IsBitwise(Reduction reduction) { return reduction >= Reduction::kBand; }

using Dims = std::vector<int64_t>;

// The product of dims[begin, end).
int64_t Product(const Dims& dims, size_t begin = 0, size_t end = SIZE_MAX);

// A dense row-major array.
struct TensorSpec {
  DType dtype = DType::kF32;
  Dims dims;

  size_t bytes() const { return static_cast<size_t>(Product(dims)) * Info(dtype).size; }
  bool operator==(const TensorSpec&) const = default;
};

// Without its dims of size 1.
TensorSpec Squeezed(TensorSpec spec);

// Prints as float32[4,5].
std::ostream& operator<<(std::ostream& out, const TensorSpec& spec);

struct Call {
  Kind kind = Kind::kBarrier;
  int size = 1;  // of the group
  Reduction reduction = Reduction::kSum;
  GroupRank peer = 0;  // the root, or the other end of a send or recv
  int tag = 0;
  // Negative dims count from the back, for each tensor by itself.
  int64_t split_dim = 0;
  int64_t concat_dim = 0;
  // kPermute sends from sources[i] to targets[i].
  std::vector<GroupRank> sources;
  std::vector<GroupRank> targets;
  std::vector<TensorSpec> inputs;
  // The results of kRecv and kAllToAllUneven, which do not follow from the inputs.
  std::vector<TensorSpec> like;
  // Whether ranks need agree only as they must on Gloo: on dtypes and numbers of elements, in any
  // shapes. A receive of one tensor then also takes a shorter message, and keeps its other
  // elements.
  bool is_lenient = false;

  bool operator==(const Call&) const = default;
};

// `dim` as an index into a shape of `rank` dims. A 0-d tensor counts as a vector of one element.
constexpr size_t Axis(int64_t dim, size_t rank) {
  if (rank == 0) return 0;
  return static_cast<size_t>(dim < 0 ? dim + static_cast<int64_t>(rank) : dim);
}

// The shape that a valid call gives for an input of shape `dims`. Int may be symbolic.
template <typename Int>
std::vector<Int> ResultDims(const Call& call, std::vector<Int> dims) {
  const KindInfo& info = Info(call.kind);
  if (info.concatenates && dims.empty()) dims.emplace_back(1);
  if (info.splits) dims[Axis(call.split_dim, dims.size())] /= call.size;
  if (info.concatenates) dims[Axis(call.concat_dim, dims.size())] *= call.size;
  return dims;
}

// What ranks must agree on about one of the call's tensors. Two tensors fit if these are equal.
TensorSpec ComparedSpec(const Call& call, const TensorSpec& spec);

// All results of a valid call. A receive from kAnySource ends with the sender's rank, as int32[1].
std::vector<TensorSpec> Results(const Call& call);

// Whether `rank` needs its inputs, and whether it gets more than zeros back.
bool ReadsInputs(const Call& call, GroupRank rank);
bool WritesResults(const Call& call, GroupRank rank);

// Throws ArgumentError, starting with `op`, unless the call can be run.
void Validate(const Call& call, std::string_view op);

// One line that holds the whole call, and its inverse, which validates.
std::string Serialize(const Call& call);
Call ParseCall(std::string_view text);

}  // namespace xla_coll
