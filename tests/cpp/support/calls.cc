#include "support/calls.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"

namespace xla_coll::test {
namespace {

constexpr int kReductionCount = static_cast<int>(Reduction::kBxor) + 1;

DType RandomDType(const Call& call, Random& random) {
  while (true) {
    const DType dtype = kDTypes[random.Below(kDTypes.size())].dtype;
    if (!Info(call.kind).reduces || IsDefined(call.reduction, dtype)) return dtype;
  }
}

std::vector<GroupRank> RandomRanks(int size, int count, Random& random) {
  std::vector<GroupRank> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  for (int i = 0; i < count; ++i) std::swap(ranks[i], ranks[i + random.Below(size - i)]);
  ranks.resize(count);
  return ranks;
}

TensorSpec RandomTensor(const Call& call, Random& random, int64_t bytes) {
  const bool splits = Info(call.kind).splits;
  const auto dims_for = [](int64_t dim) { return dim < 0 ? -dim : dim + 1; };
  int64_t rank = std::max(dims_for(call.split_dim), dims_for(call.concat_dim)) + random.Below(2);
  if (rank == 1 && !splits && bytes == 0 && random.Below(4) == 0) rank = 0;

  TensorSpec spec{RandomDType(call, random), Dims(rank)};
  for (int64_t& dim : spec.dims)
    dim = bytes == 0 && random.Below(16) == 0 ? 0 : 1 + random.Below(5);
  if (splits) spec.dims[Axis(call.split_dim, rank)] *= call.size;
  if (bytes != 0) spec.dims.back() *= bytes / static_cast<int64_t>(spec.bytes()) + 1;
  return spec;
}

}  // namespace

bool IsDefined(Reduction reduction, DType dtype) {
  try {
    Validate({.kind = Kind::kAllReduce, .reduction = reduction, .inputs = {{dtype, {}}}}, "");
    return true;
  } catch (const ArgumentError&) {
    return false;
  }
}

Call RandomCall(Kind kind, int size, Random& random, int64_t bytes) {
  const KindInfo& info = Info(kind);
  Call call{.kind = kind, .size = size};
  if (info.reduces) call.reduction = static_cast<Reduction>(random.Below(kReductionCount));
  if (info.peer != nullptr) call.peer = random.Below(size);
  if (info.splits) call.split_dim = random.Below(4) - 2;
  if (info.concatenates) call.concat_dim = random.Below(4) - 2;
  if (kind == Kind::kPermute) {
    const int pairs = 1 + random.Below(size);
    call.sources = RandomRanks(size, pairs, random);
    call.targets = RandomRanks(size, pairs, random);
  }

  if (kind == Kind::kAllToAllUneven) {
    call.inputs.assign(size, RandomTensor(call, random, bytes / size));
    call.like = call.inputs;
  } else if (kind == Kind::kAllToAllRagged) {
    TensorSpec rows = RandomTensor(call, random, bytes / size / 3);
    rows.dims.insert(rows.dims.begin(), {size, 3});
    call.inputs = {rows, {random.Below(2) == 0 ? DType::kS32 : DType::kS64, {size}}};
  } else {
    const int count = 1 + random.Below(4);
    auto& tensors = kind == Kind::kRecv ? call.like : call.inputs;
    for (int i = 0; i < count; ++i) tensors.push_back(RandomTensor(call, random, bytes / count));
  }
  Validate(call, info.name);
  return call;
}

}  // namespace xla_coll::test
