#include "torch/c10d/process_group.h"

#include <algorithm>

#include "torch/c10d/sparse.h"
#include "torch/errors.h"
#include "torch/host/host_calls.h"
#include "torch/lazy/order.h"

// Other backends' groups are called by torch 2.9's names, five of which later releases deprecate.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace xla_coll::pytorch {
namespace {

constexpr const char* kBackendName = "xla_coll";

// c10d keeps a group's name, devices and options in its backends. This one holds nothing else.
class MetadataBackend final : public c10d::Backend {
 public:
  MetadataBackend(int rank, int size, std::chrono::milliseconds timeout)
      : Backend(rank, size), options_(c10::make_intrusive<Options>(kBackendName, timeout)) {}

  const std::string getBackendName() const override { return kBackendName; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }

 private:
  c10::intrusive_ptr<Options> options_;
};

Reduction ToReduction(const c10d::ReduceOp& op) {
  static_assert(static_cast<int>(Reduction::kBxor) == c10d::ReduceOp::BXOR);
  if (op.op_ > c10d::ReduceOp::BXOR) Refuse("ReduceOp.PREMUL_SUM is specific to NCCL");
  return static_cast<Reduction>(op.op_);
}

GroupRank ToRank(int64_t rank) {
  return static_cast<GroupRank>(std::clamp<int64_t>(rank, INT_MIN, INT_MAX));
}

// Several tensors in these places stood for several devices in one process.
template <typename T>
const T& Only(const std::vector<T>& items, const char* op) {
  if (items.size() != 1) Refuse(op, ": expected one tensor or list, but got ", items.size());
  return items[0];
}

Tensors Flattened(const std::vector<Tensors>& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

}  // namespace

ProcessGroup::ProcessGroup(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<Group> group,
                           std::chrono::milliseconds timeout)
    : compat::ProcessGroup(std::move(store), group->info().rank, group->info().size()),
      group_(std::move(group)) {
  const auto metadata = c10::make_intrusive<MetadataBackend>(rank_, size_, timeout);
  setBackend(c10::kCPU, CUSTOM, metadata);
  setBackend(c10::kXLA, CUSTOM, metadata);
  setDefaultBackend(CUSTOM);
  c10d::ProcessGroup::setGroupName(group_->info().name);
}

void ProcessGroup::ShareWith(c10::intrusive_ptr<c10d::ProcessGroup> others) {
  others_ = std::move(others);
  for (const c10::Device device : others_->getDeviceTypes()) {
    other_devices_.push_back(device.type());
    // Not setBackend, which keeps one backend for all devices whose backends are CUSTOM.
    deviceTypes_.insert(device.type());
    deviceTypeToBackend_[device.type()] = others_->getBackend(device.type());
  }
}

c10d::ProcessGroup* ProcessGroup::OtherFor(c10::DeviceType device) const {
  if (std::ranges::find(other_devices_, device) == other_devices_.end()) return nullptr;
  // The other backend may block, while a peer waits for one of our pending calls.
  Translated([] { LaunchLazyCollectives(); });
  return others_.get();
}

c10d::ProcessGroup* ProcessGroup::OtherFor(const Tensors& tensors) const {
  return !others_ || tensors.empty() || IsTracing() ? nullptr
                                                    : OtherFor(tensors[0].device().type());
}

const std::string ProcessGroup::getBackendName() const { return kBackendName; }

std::vector<std::shared_ptr<Group>> ProcessGroup::WithFollowers() const {
  std::vector<std::shared_ptr<Group>> groups;
  if (group_->role() == Group::Role::kDefault) groups = Group::Implicit();
  groups.insert(groups.begin(), group_);
  return groups;
}

void ProcessGroup::setTimeout(std::chrono::milliseconds timeout) {
  Translated([&] {
    for (const auto& group : WithFollowers()) group->communicator()->set_timeout(timeout);
  });
  getDefaultBackend()->getBackendOptions()->timeout = timeout;
  if (others_) others_->setTimeout(timeout);
}

void ProcessGroup::shutdown() {
  group_->Close();
  if (others_) others_->shutdown();
}

void ProcessGroup::abort() {
  if (others_) others_->abort();
  Translated([&] {
    for (const auto& group : WithFollowers()) {
      const comm::GroupInfo& info = group->info();
      group->communicator()->Abort(
          Cat(info.Mention({info.rank}), " aborted group '", info.name, "'"));
    }
  });
}

template <typename Options, typename Build>
WorkPtr ProcessGroup::Launch(const char* op, const Options& options, Tensors results,
                             const Build& build) {
  return Translated([&] {
    // As on other backends, autograd sees nothing of these calls.
    const at::NoGradGuard no_gradient;
    const at::AutoDispatchBelowADInplaceOrView no_version_bump;
    return Run(op, build(CallAdapter(op, rank_, size_)), {options.asyncOp, options.timeout},
               std::move(results));
  });
}

WorkPtr ProcessGroup::Run(const char* op, AdaptedCall adapted, Mode mode, Tensors results) {
  Call& call = adapted.call;
  const Tensors like = TakesLike(call.kind) ? adapted.outputs : Tensors();
  call.size = size_;
  const bool has_results = call.kind != Kind::kSend && WritesResults(call, rank_);
  if (!std::ranges::all_of(adapted.inputs, IsHostMemory) ||
      !std::ranges::all_of(adapted.outputs, IsHostMemory)) {
    for (const StagingCopy& copy : adapted.staging.copies) copy.to.copy_(copy.from);
    CallOpAs(
        op, has_results ? Form::kOut : Form::kFunctional,
        {std::move(call), group_->info().name, std::move(adapted.inputs), like, adapted.outputs});
    if (adapted.staging.deliver) adapted.staging.deliver(adapted.outputs);
    return CompletedWork(std::move(results));
  }

  Describe(call, op, adapted.inputs, like);
  if (has_results) CheckOutputs(call, op, adapted.inputs, adapted.outputs);
  for (const StagingCopy& copy : adapted.staging.copies) CheckMemory(op, "an input", copy.from);
  if (adapted.staging.deliver) {
    for (const at::Tensor& result : results) CheckMemory(op, "an output", result);
    adapted.staging.delivered = results;
  }
  if (adapted.inputs.empty() && call.kind != Kind::kBarrier) return CompletedWork({});
  const auto timeout =
      mode.timeout == c10d::kUnsetTimeout ? std::nullopt : std::optional(mode.timeout);
  if (mode.is_async) {
    auto host = std::make_shared<HostCall>(std::move(call), rank_, std::move(adapted.inputs),
                                           std::move(adapted.outputs), std::move(adapted.staging), timeout);
    return Tracked(SubmittedWork(group_, std::move(host), std::move(results)));
  }
  HostCall host(std::move(call), rank_, std::move(adapted.inputs), std::move(adapted.outputs),
                std::move(adapted.staging), timeout);
  HostCalls(*group_).Run(host);
  return CompletedWork(std::move(results));
}

WorkPtr ProcessGroup::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  if (auto* other = OtherFor(tensors)) return other->broadcast(tensors, options);
  return Launch("broadcast", options, tensors, [&](const CallAdapter&) {
    return AdaptedCall{
        {.kind = Kind::kBroadcast, .peer = ToRank(options.rootRank)}, tensors, tensors};
  });
}

WorkPtr ProcessGroup::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (auto* other = OtherFor(tensors)) return other->allreduce(tensors, options);
  if (tensors.size() == 1 && tensors[0].is_sparse() && tensors[0].is_cpu()) {
    SumSparse(*this, tensors[0], options);
    return CompletedWork(tensors);
  }
  return Launch("all_reduce", options, tensors, [&](const CallAdapter&) {
    return AdaptedCall{
        {.kind = Kind::kAllReduce, .reduction = ToReduction(options.reduceOp)}, tensors, tensors};
  });
}

WorkPtr ProcessGroup::allreduce_coalesced(Tensors& tensors,
                                          const c10d::AllreduceCoalescedOptions& options) {
  if (auto* other = OtherFor(tensors)) return other->allreduce_coalesced(tensors, options);
  return allreduce(tensors, options);
}

WorkPtr ProcessGroup::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  if (auto* other = OtherFor(tensors)) return other->reduce(tensors, options);
  return Launch("reduce", options, tensors, [&](const CallAdapter&) {
    const GroupRank root = ToRank(options.rootRank);
    return AdaptedCall{
        {.kind = Kind::kReduce, .reduction = ToReduction(options.reduceOp), .peer = root},
        tensors,
        rank_ == root ? tensors : Tensors()};
  });
}

WorkPtr ProcessGroup::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                const c10d::AllgatherOptions& options) {
  if (auto* other = OtherFor(inputs)) return other->allgather(outputs, inputs, options);
  return Launch("all_gather", options, Flattened(outputs), [&](const CallAdapter& adapter) {
    return adapter.AllGatherList(Only(outputs, "all_gather"), Only(inputs, "all_gather"));
  });
}

WorkPtr ProcessGroup::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) {
  if (auto* other = OtherFor(inputs)) return other->allgather_coalesced(outputs, inputs, options);
  return Launch(
      "all_gather_coalesced", options, Flattened(outputs),
      [&](const CallAdapter& adapter) { return adapter.AllGatherLists(outputs, inputs); });
}

WorkPtr ProcessGroup::_allgather_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::AllgatherOptions& options) {
  Tensors outputs = {output};
  Tensors inputs = {input};
  if (auto* other = OtherFor(inputs)) return other->_allgather_base(output, input, options);
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr ProcessGroup::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::AllgatherOptions& options) {
  if (auto* other = OtherFor(inputs))
    return other->allgather_into_tensor_coalesced(outputs, inputs, options);
  return Launch("all_gather_into_tensor", options, outputs,
                [&](const CallAdapter& adapter) { return adapter.AllGatherInto(outputs, inputs); });
}

WorkPtr ProcessGroup::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                             const c10d::GatherOptions& options) {
  if (auto* other = OtherFor(inputs)) return other->gather(outputs, inputs, options);
  const Tensors list = Flattened(outputs);
  return Launch("gather", options, list, [&](const CallAdapter& adapter) {
    return adapter.Gather(list, Only(inputs, "gather"), ToRank(options.rootRank));
  });
}

WorkPtr ProcessGroup::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                     const c10d::ReduceScatterOptions& options) {
  if (auto* other = OtherFor(outputs)) return other->reduce_scatter(outputs, inputs, options);
  return Launch("reduce_scatter", options, outputs, [&](const CallAdapter& adapter) {
    return adapter.ReduceScatterList(Only(outputs, "reduce_scatter"), Flattened(inputs),
                                     ToReduction(options.reduceOp));
  });
}

WorkPtr ProcessGroup::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                           const c10d::ReduceScatterOptions& options) {
  Tensors outputs = {output};
  Tensors inputs = {input};
  if (auto* other = OtherFor(inputs)) return other->_reduce_scatter_base(output, input, options);
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr ProcessGroup::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::ReduceScatterOptions& options) {
  if (auto* other = OtherFor(outputs))
    return other->reduce_scatter_tensor_coalesced(outputs, inputs, options);
  return Launch("reduce_scatter_tensor", options, outputs, [&](const CallAdapter& adapter) {
    return adapter.ReduceScatterFrom(outputs, inputs, ToReduction(options.reduceOp));
  });
}

WorkPtr ProcessGroup::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                              const c10d::ScatterOptions& options) {
  if (auto* other = OtherFor(outputs)) return other->scatter(outputs, inputs, options);
  return Launch("scatter", options, outputs, [&](const CallAdapter& adapter) {
    return adapter.Scatter(Only(outputs, "scatter"), Flattened(inputs), ToRank(options.rootRank));
  });
}

WorkPtr ProcessGroup::alltoall(Tensors& outputs, Tensors& inputs,
                               const c10d::AllToAllOptions& options) {
  if (auto* other = OtherFor(inputs)) return other->alltoall(outputs, inputs, options);
  return Launch("all_to_all", options, outputs, [&](const CallAdapter&) {
    return AdaptedCall{{.kind = Kind::kAllToAllUneven}, inputs, outputs};
  });
}

WorkPtr ProcessGroup::alltoall_base(at::Tensor& output, at::Tensor& input, Dims& output_splits,
                                    Dims& input_splits, const c10d::AllToAllOptions& options) {
  return AllToAllSingle(output, input, {output_splits.begin(), output_splits.end()},
                        {input_splits.begin(), input_splits.end()}, options);
}

WorkPtr ProcessGroup::AllToAllSingle(const at::Tensor& output, const at::Tensor& input,
                                     const Sizes& output_splits, const Sizes& input_splits,
                                     const c10d::AllToAllOptions& options) {
  if (auto* other = OtherFor({input})) {
    Tensors both = {output, input};
    Dims received = C10_AS_INTARRAYREF_SLOW(output_splits).vec();
    Dims sent = C10_AS_INTARRAYREF_SLOW(input_splits).vec();
    return other->alltoall_base(both[0], both[1], received, sent, options);
  }
  return Launch("all_to_all_single", options, {output}, [&](const CallAdapter& adapter) {
    return adapter.AllToAllSingle(output, input, output_splits, input_splits);
  });
}

WorkPtr ProcessGroup::send(Tensors& tensors, int dst, int tag) {
  if (auto* other = OtherFor(tensors)) return other->send(tensors, dst, tag);
  return Launch("send", c10d::BarrierOptions(), tensors, [&](const CallAdapter&) {
    return AdaptedCall{{.kind = Kind::kSend, .peer = dst, .tag = tag}, tensors};
  });
}

WorkPtr ProcessGroup::recv(Tensors& tensors, int src, int tag) {
  if (auto* other = OtherFor(tensors)) return other->recv(tensors, src, tag);
  TORCH_CHECK_VALUE(src >= 0, "recv: src is ", src, ", but the group has ranks 0 to ", size_ - 1);
  if (!IsTracing()) return Receive(tensors, src, tag);
  // A traced receive must neither wait for the real ones that are pending, nor start them.
  return Launch("recv", c10d::BarrierOptions(), tensors, [&](const CallAdapter&) {
    return AdaptedCall{{.kind = Kind::kRecv, .peer = src, .tag = tag}, {}, tensors};
  });
}

WorkPtr ProcessGroup::recvAnysource(Tensors& tensors, int tag) {
  if (auto* other = OtherFor(tensors)) return other->recvAnysource(tensors, tag);
  return Receive(tensors, kAnySource, tag);
}

WorkPtr ProcessGroup::Receive(Tensors& tensors, GroupRank source, int tag) {
  return Translated([&] {
    Call call{.kind = Kind::kRecv, .size = size_, .peer = source, .tag = tag};
    Describe(call, "recv", {}, tensors);
    CheckOutputs(call, "recv", {}, tensors);
    if (tensors.empty()) return CompletedWork({});
    if (std::ranges::all_of(tensors, IsHostMemory)) {
      auto receive = std::make_shared<HostCall>(std::move(call), rank_, Tensors(), tensors);
      return Tracked(SubmittedWork(group_, std::move(receive), tensors));
    }
    return Tracked(
        LazyReceiveWork(group_, {std::move(call), group_->info().name, {}, tensors, tensors}));
  });
}

WorkPtr ProcessGroup::barrier(const c10d::BarrierOptions& options) {
  if (auto* other = OtherFor(options.device.value_or(c10::kCPU).type()))
    return other->barrier(options);
  return Launch("barrier", options, {},
                [](const CallAdapter&) { return AdaptedCall{{.kind = Kind::kBarrier}}; });
}

// Any of our waits names all the ranks that never arrived.
void ProcessGroup::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  Launch("barrier", c10d::BarrierOptions{.timeout = options.timeout, .asyncOp = false}, {},
         [](const CallAdapter&) { return AdaptedCall{{.kind = Kind::kBarrier}}; });
}

void ProcessGroup::startCoalescing(c10::DeviceType device) {
  if (auto* other = OtherFor(device)) return other->startCoalescing(device);
  const std::lock_guard lock(coalescing_mutex_);
  coalesced_.emplace();
}

WorkPtr ProcessGroup::Tracked(WorkPtr work) {
  const std::lock_guard lock(coalescing_mutex_);
  if (coalesced_) coalesced_->push_back(work);
  return work;
}

// The manager waits for this handle instead of those of its calls.
WorkPtr ProcessGroup::endCoalescing(c10::DeviceType device) {
  if (auto* other = OtherFor(device)) return other->endCoalescing(device);
  const std::lock_guard lock(coalescing_mutex_);
  return CombinedWork(std::exchange(coalesced_, std::nullopt).value_or(std::vector<WorkPtr>()));
}

}  // namespace xla_coll::pytorch
