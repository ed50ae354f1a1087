// The xla_coll backend of torch.distributed.
//
// It is a ProcessGroup and not a Backend, because c10d reaches a Backend through ops that have no
// XLA kernels and do not declare what they write.
#pragma once

#include "torch/c10d/adapter.h"
#include "torch/c10d/work.h"
#include "torch/compat.h"

namespace xla_coll::pytorch {

class ProcessGroup final : public compat::ProcessGroup {
 public:
  ProcessGroup(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<Group> group,
               std::chrono::milliseconds timeout);

  // From now on `others` serves the devices that it has backends for, as the Gloo part of
  // "cpu:gloo,xla:xla_coll" does. It has the same ranks, and ends with this group.
  void ShareWith(c10::intrusive_ptr<c10d::ProcessGroup> others);

  const std::string getBackendName() const override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void shutdown() override;
  void abort() override;

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override;

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Dims& output_splits,
                        Dims& input_splits, const c10d::AllToAllOptions& options) override;

  // The same for Python, where split sizes may be symbolic.
  WorkPtr AllToAllSingle(const at::Tensor& output, const at::Tensor& input,
                         const Sizes& output_splits, const Sizes& input_splits,
                         const c10d::AllToAllOptions& options);

  WorkPtr send(Tensors& tensors, int dst, int tag) override;
  WorkPtr recv(Tensors& tensors, int src, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;

  // The coalescing manager hands us its collectives as one list, and sends need no batching.
  void startCoalescing(c10::DeviceType device) override;
  WorkPtr endCoalescing(c10::DeviceType device) override;

 private:
  struct Mode {
    bool is_async;
    std::chrono::milliseconds timeout;
  };

  // The group that serves this device in our place, or null.
  c10d::ProcessGroup* OtherFor(c10::DeviceType device) const;
  c10d::ProcessGroup* OtherFor(const Tensors& tensors) const;
  // `build` takes a CallAdapter and returns an AdaptedCall. `results` are those of the handle.
  template <typename Options, typename Build>
  WorkPtr Launch(const char* op, const Options& options, Tensors results, const Build& build);
  WorkPtr Run(const char* op, AdaptedCall adapted, Mode mode, Tensors results);
  WorkPtr Receive(Tensors& tensors, GroupRank source, int tag);
  // Adds an unfinished call to those of the coalescing manager, if one is open.
  WorkPtr Tracked(WorkPtr work);
  // The default group stands for the implicit ones too.
  std::vector<std::shared_ptr<Group>> WithFollowers() const;

  std::shared_ptr<Group> group_;
  c10::intrusive_ptr<c10d::ProcessGroup> others_;
  std::vector<c10::DeviceType> other_devices_;
  std::mutex coalescing_mutex_;
  std::optional<std::vector<WorkPtr>> coalesced_;
};

}  // namespace xla_coll::pytorch
