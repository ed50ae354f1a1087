#include "core/call.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace xla_coll {
namespace {

constexpr auto kKinds = std::to_array<KindInfo>({
    {.name = "all_gather", .concatenates = true},
    {.name = "reduce_scatter", .reduces = true, .splits = true},
    {.name = "all_to_all", .splits = true, .concatenates = true},
    {.name = "all_reduce", .reduces = true},
    {.name = "broadcast", .peer = "root"},
    {.name = "reduce", .reduces = true, .peer = "root"},
    {.name = "gather", .concatenates = true, .peer = "root"},
    {.name = "scatter", .splits = true, .peer = "root"},
    {.name = "permute"},
    {.name = "all_to_all_uneven"},
    {.name = "all_to_all_ragged"},
    {.name = "send", .peer = "dst"},
    {.name = "recv", .peer = "src"},
    {.name = "barrier"},
});

constexpr auto kReductions =
    std::to_array<std::string_view>({"sum", "avg", "product", "min", "max", "band", "bor", "bxor"});

}  // namespace

const KindInfo& Info(Kind kind) { return kKinds.at(static_cast<size_t>(kind)); }

std::string_view Name(Reduction reduction) {
  return kReductions.at(static_cast<size_t>(reduction));
}

std::optional<Kind> FindKind(std::string_view name) {
  const auto* found = std::ranges::find(kKinds, name, &KindInfo::name);
  if (found == kKinds.end()) return std::nullopt;
  return static_cast<Kind>(found - kKinds.begin());
}

std::optional<Reduction> FindReduction(std::string_view name) {
  const auto* found = std::ranges::find(kReductions, name);
  if (found == kReductions.end()) return std::nullopt;
  return static_cast<Reduction>(found - kReductions.begin());
}

int64_t Product(const Dims& dims, size_t begin, size_t end) {
  int64_t product = 1;
  for (size_t i = begin; i < std::min(end, dims.size()); ++i) product *= dims[i];
  return product;
}

TensorSpec Squeezed(TensorSpec spec) {
  std::erase(spec.dims, 1);
  return spec;
}

std::ostream& operator<<(std::ostream& out, const TensorSpec& spec) {
  return out << Info(spec.dtype).name << '[' << Join(spec.dims, ",") << ']';
}

TensorSpec ComparedSpec(const Call& call, const TensorSpec& spec) {
  return Squeezed(call.is_lenient ? TensorSpec{spec.dtype, {Product(spec.dims)}} : spec);
}

std::vector<TensorSpec> Results(const Call& call) {
  if (call.kind == Kind::kSend) return {};
  if (call.kind == Kind::kRecv || call.kind == Kind::kAllToAllUneven) {
    std::vector<TensorSpec> results = call.like;
    if (call.peer == kAnySource) results.push_back({DType::kS32, {1}});
    return results;
  }
  std::vector<TensorSpec> results;
  results.reserve(call.inputs.size());
  for (const TensorSpec& input : call.inputs) {
    results.push_back({input.dtype, ResultDims(call, input.dims)});
  }
  return results;
}

bool ReadsInputs(const Call& call, GroupRank rank) {
  if (call.kind == Kind::kBroadcast || call.kind == Kind::kScatter) return rank == call.peer;
  if (call.kind == Kind::kPermute) return std::ranges::count(call.sources, rank) != 0;
  return true;
}

bool WritesResults(const Call& call, GroupRank rank) {
  if (call.kind == Kind::kReduce || call.kind == Kind::kGather) return rank == call.peer;
  if (call.kind == Kind::kPermute) return std::ranges::count(call.targets, rank) != 0;
  return true;
}

}  // namespace xla_coll
