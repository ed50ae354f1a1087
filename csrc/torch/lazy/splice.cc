#include "torch/lazy/splice.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include <mutex>
#include <unordered_map>

#include "core/hash.h"
#include "torch/group.h"
#include "torch/host/host_calls.h"
#include "torch/lazy/mesh.h"
#include "torch/lazy/order.h"
#include "torch/profiling.h"
#include "xla/lowering/lower.h"
#include "xla/pjrt/plugin.h"
#include "xla/spmd/regions.h"

namespace xla_coll::pytorch {
namespace {

// What was made for a key. Values are made and destroyed outside the lock, since that may take the
// GIL. Sizes that never repeat would fill it for ever, so a full cache starts over.
template <typename Value>
class Cache {
 public:
  std::shared_ptr<const Value> Get(uint64_t key, const std::function<Value()>& make) {
    std::unique_lock lock(mutex_);
    if (const auto found = values_.find(key); found != values_.end()) return found->second;
    lock.unlock();
    auto value = std::make_shared<const Value>(make());
    decltype(values_) dropped;
    const std::lock_guard again(mutex_);
    if (values_.size() == kCapacity) dropped.swap(values_);
    values_.emplace(key, value);
    return value;
  }

 private:
  static constexpr size_t kCapacity = 2048;
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<const Value>> values_;
};

DType ParseType(const std::string& name) {
  const std::optional<DType> dtype = FindDType(&DTypeInfo::xla_name, name);
  if (!dtype) Refuse("collectives do not carry the XLA element type ", name);
  return *dtype;
}

// The type in which XLA stores a tensor of this dtype that comes from the host. Some devices, and
// XLA_USE_BF16 and its like, make it narrower.
DType UsualType(at::ScalarType dtype) {
  static auto* types = new Cache<DType>;
  return *types->Get(static_cast<uint64_t>(dtype), [&] {
    const LazyGraph& graph = LazyGraph::Get();
    return ParseType(graph.element_types({graph.upload(at::zeros({1}, dtype))}).at(0));
  });
}

// Some ops store their results in another type, which a peer that computed its own in another way
// would not expect.
Tensors InUsualTypes(Tensors tensors, const std::vector<TensorSpec>& specs) {
  static auto* conversions = new Cache<LazyGraph::Module>;  // never freed: it holds Python objects
  const LazyGraph& graph = LazyGraph::Get();
  const std::vector<std::string> types = graph.element_types(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (types[i] == Info(specs[i].dtype).xla_name) continue;
    const TensorSpec stored{ParseType(types[i]), specs[i].dims};
    const auto convert = conversions->Get(Hash().AddAll(std::array{stored, specs[i]}).value(), [&] {
      return graph.define("convert", lowering::LowerConversion(stored, specs[i].dtype));
    });
    tensors[i] = (*convert)({tensors[i]}).at(0);
  }
  return tensors;
}

// torch_xla gives a result the dtype of its XLA type, and calls unsigned types signed.
at::Tensor Labelled(const at::Tensor& result, at::ScalarType dtype) {
  if (result.scalar_type() == dtype) return result;
  // Under XLA_USE_32BIT_LONG it cannot cast from int32 to int64, but it can promote.
  if (dtype == at::kLong) return result.add(result.new_zeros(result.sizes(), dtype));
  return result.to(dtype);
}

// Portable HLO pads all pieces to one size, and no rank knows the sizes of other pairs.
int64_t AgreeOnCapacity(Group& group, const Call& call) {
  size_t largest = 0;
  for (const TensorSpec& input : call.inputs) largest = std::max(largest, input.bytes());
  const Tensors agreed = {at::scalar_tensor(static_cast<int64_t>(largest), at::kLong)};
  HostCall maximum({.kind = Kind::kAllReduce,
                    .size = call.size,
                    .reduction = Reduction::kMax,
                    .inputs = {{DType::kS64, {}}}},
                   group.info().rank, agreed, agreed);
  HostCalls(group).Run(maximum);
  return agreed[0].item<int64_t>();
}

lowering::Target TargetOf(Group& group, const Call& call, bool pin_layout) {
  const comm::GroupInfo& info = group.info();
  lowering::Target target{.group = group.alias(), .rank = info.rank, .pin_layout = pin_layout};
  if (pjrt::PluginIsRunning() && !pjrt::PluginOptions().is_portable) {
    for (const GlobalRank each : info.members) {
      target.replicas.push_back(static_cast<ReplicaId>(each));
    }
    target.replica_count = group.world_size();
    target.is_portable = false;
    return target;
  }
  const std::string_view op = Info(call.kind).name;
  const Device device = Device::Get(op);
  target.replicas = group.replicas().Get(*group.communicator(), op);
  target.replica_count = device.replica_count;
  target.reduces_in_float32 = device.reduces_in_float32;
  lowering::RequirePortable(call, target);
  if (call.kind == Kind::kAllToAllUneven) target.capacity = AgreeOnCapacity(group, call);
  return target;
}

struct Lowered {
  LazyGraph::Module module;
  uint64_t key;  // as in OrderedCall
};

std::shared_ptr<const Lowered> LowerOnce(const Call& call, const lowering::Target& target) {
  static auto* modules = new Cache<Lowered>;  // never freed: it holds Python objects
  Hash hash = Hash().Add(call);
  hash.AddAll(target.group).AddAll(target.replicas).Add(target.replica_count).Add(target.rank);
  hash.Add(target.capacity).Add(target.pin_layout);
  return modules->Get(hash.value(), [&] {
    // A call that moves nothing has no instruction, so only its intent can run.
    const bool runs = !target.is_portable || lowering::HasInstructions(call);
    const std::string name(Info(call.kind).name);
    return Lowered{LazyGraph::Get().define(name, lowering::Lower(call, target)),
                   runs ? lowering::IntentOf(call, target).Key() : 0};
  });
}

OrderedCall Ordered(const Group& group, const Call& call, lowering::Target target, uint64_t key) {
  const Kind kind = call.kind;
  OrderedCall ordered{kind, group.info().name, key, call.peer, call.tag};
  if (!target.is_portable) return ordered;
  ordered.replicas = std::move(target.replicas);
  if (kind != Kind::kPermute && !IsPointToPoint(kind)) ordered.is_pinned = target.pin_layout;
  ordered.mistake_bit = lowering::MistakeBitOf(kind);
  return ordered;
}

}  // namespace

Tensors Splice(Group& group, Call call, const Tensors& inputs, const Tensors& like,
               bool pin_layout) {
  const Tensors& typed = TakesLike(call.kind) ? like : inputs;
  XLA_COLL_PROFILE(call.kind, inputs.empty() ? like : inputs);
  // A message may have arrived before its group failed.
  if (const auto communicator = group.communicator(); call.kind != Kind::kRecv) {
    communicator->ThrowIfFailed();
  }
  for (size_t i = 0; i < inputs.size(); ++i)
    call.inputs[i].dtype = UsualType(inputs[i].scalar_type());
  for (size_t i = 0; i < like.size(); ++i) call.like[i].dtype = UsualType(like[i].scalar_type());

  lowering::Target target = TargetOf(group, call, pin_layout);
  const auto lowered = LowerOnce(call, target);
  const OrderedCall ordered = Ordered(group, call, std::move(target), lowered->key);
  std::optional<Tensors> traced = AppendCall(ordered, [&](const at::Tensor& token) {
    Tensors operands = InUsualTypes(inputs, call.inputs);
    operands.push_back(token);
    return lowered->module(operands);
  });

  const std::vector<TensorSpec> specs = traced ? std::vector<TensorSpec>() : Results(call);
  Tensors results = std::move(traced).value_or(Tensors());
  for (size_t i = 0; i < specs.size(); ++i) {
    const at::ScalarType dtype = i < typed.size() ? typed[i].scalar_type() : at::kInt;
    results.push_back(at::zeros(specs[i].dims, typed[0].options().dtype(dtype)));
  }
  for (size_t i = 0; i < std::min(results.size(), typed.size()); ++i) {
    results[i] = Labelled(results[i], typed[i].scalar_type());
  }
  return results;
}

Tensors SpliceManual(const lowering::DeviceGroups& groups, Call call, const Tensors& inputs) {
  static auto* modules = new Cache<LazyGraph::Module>;  // never freed: it holds Python objects
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.inputs[i].dtype = UsualType(inputs[i].scalar_type());
  }
  Hash hash = Hash().Add(call);
  for (const Dims& group : groups) hash.AddAll(group);
  const auto module = modules->Get(hash.value(), [&] {
    const std::string name(Info(call.kind).name);
    const std::string lowered = lowering::LowerManual(
        call,
        {.reduces_in_float32 = Device::Get(name).reduces_in_float32, .device_groups = groups});
    // Too slow for every call. Our runtime checks each graph again when it compiles it.
    if (!Mesh::Get().are_shards(inputs)) Refuse(name, ": ", spmd::kOutsideRegion);
    return LazyGraph::Get().define(name, lowered);
  });
  Tensors results = (*module)(InUsualTypes(inputs, call.inputs));
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = Labelled(results[i], inputs[i].scalar_type());
  }
  return results;
}

}  // namespace xla_coll::pytorch
