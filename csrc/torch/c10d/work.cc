#include "torch/c10d/work.h"

#include <algorithm>
#include <atomic>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/errors.h"
#include "torch/lazy/order.h"

namespace xla_coll::pytorch {
namespace {

using Future = c10::ivalue::Future;
using Milliseconds = std::chrono::milliseconds;

std::atomic<int> open_futures;

}  // namespace

// What all our handles share: the results, and a future that is made only if it is asked for.
class ResultWork : public c10d::Work {
 public:
  explicit ResultWork(Tensors results) : results_(std::move(results)) {}

  Tensors result() override { return results_; }

  // A caller who polls may never call wait, and would take a failed call's outputs for results.
  bool isCompleted() override {
    if (!has_ended()) {
      LaunchLazyCollectives();
      Poll();
    }
    return AwaitOutcome(Milliseconds(0)) && Work::wait(kNoTimeout);
  }

  bool wait(Milliseconds /*timeout*/) override {
    AwaitOutcome(std::nullopt);
    return Work::wait(kNoTimeout);
  }

  c10::intrusive_ptr<Future> getFuture() override {
    if (!has_ended()) LaunchLazyCollectives();
    std::call_once(has_future_, [&] {
      future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors());
      ++open_futures;
      if (has_ended()) return Resolve();
      SetFutureIsOpen(true);
      future_->addCallback([this](Future&) { SetFutureIsOpen(false); });
      AfterEnd([self = c10::intrusive_ptr<ResultWork>::reclaim_copy(this)] { self->Resolve(); });
    });
    return future_;
  }

  // Unlike isCompleted, this neither polls nor throws.
  bool has_ended() { return Work::isCompleted(); }

  // Only the first call counts.
  void Complete(std::exception_ptr error = nullptr) {
    std::unique_lock lock(mutex_);
    if (std::exchange(completed_, true)) return;
    exception_ = std::move(error);
    lock.unlock();
    cv_.notify_all();
  }

 protected:
  // Waits for the call to end, and for its future to show that. Returns false at the limit.
  bool AwaitOutcome(std::optional<Milliseconds> limit) {
    std::unique_lock lock(mutex_);
    const auto is_known = [&] { return completed_ && !future_is_open_; };
    if (limit) return *limit == limit->zero() ? is_known() : cv_.wait_for(lock, *limit, is_known);
    cv_.wait(lock, is_known);
    return true;
  }

 private:
  // Makes what progress it can without waiting.
  virtual void Poll() {}
  // Has `resolve` run once the call has ended. That runs callbacks, which would swallow a
  // KeyboardInterrupt, so it belongs on a thread of ours.
  virtual void AfterEnd(const std::function<void()>& resolve) { resolve(); }

  void Resolve() {
    --open_futures;
    exception_ ? future_->setError(exception_) : future_->markCompleted(results_);
  }

  void SetFutureIsOpen(bool is_open) {
    const std::lock_guard lock(mutex_);
    future_is_open_ = is_open;
    cv_.notify_all();
  }

  std::once_flag has_future_;
  bool future_is_open_ = false;
  Tensors results_;
  c10::intrusive_ptr<Future> future_;
};

namespace {

// PyTorch's own groups do this for each call, so that wait_tensor finds its handle.
WorkPtr Registered(WorkPtr work) {
  if (c10d::allow_inflight_collective_as_graph_input()) {
    for (const at::Tensor& result : work->result()) c10d::register_work(result, work);
  }
  return work;
}

std::exception_ptr ErrorOf(const std::function<void()>& body) {
  try {
    Translated(body);
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

class HostWork final : public ResultWork {
 public:
  HostWork(std::shared_ptr<Group> group, Tensors results)
      : ResultWork(std::move(results)), group_(std::move(group)) {}

  void Submit(std::function<void()> body, Footprint footprint) {
    const auto self = c10::intrusive_ptr<HostWork>::reclaim_copy(this);
    ticket_ = group_->queue().Submit(
        [self, body = std::move(body)] { self->Complete(ErrorOf(body)); }, std::move(footprint));
  }

  bool wait(Milliseconds timeout) override {
    LaunchLazyCollectives();
    if (timeout == kNoTimeout) {
      Translated([&] { group_->queue().RunThrough(ticket_); });
    } else if (!AwaitOutcome(timeout)) {
      C10_THROW_ERROR(DistBackendError, Cat("wait timed out after ", timeout.count(),
                                            " ms; the collective is still running"));
    }
    return ResultWork::wait(kNoTimeout);
  }

  c10::intrusive_ptr<Future> getFuture() override {
    if (!has_ended()) Poll();
    return ResultWork::getFuture();
  }

 private:
  // A forked child has no worker that would complete the call.
  void Poll() override {
    Translated([&] { group_->ThrowIfInherited(); });
  }

  void AfterEnd(const std::function<void()>& resolve) override {
    ticket_ = group_->queue().SubmitCallbacks(resolve, group_);
  }

  std::shared_ptr<Group> group_;
  std::atomic<uint64_t> ticket_ = 0;
};

class HostReceive final : public ResultWork {
 public:
  HostReceive(std::shared_ptr<Group> group, Call call, Tensors outputs)
      : ResultWork(outputs),
        group_(std::move(group)),
        call_(std::make_shared<HostCall>(std::move(call), group_->info().rank, Tensors(),
                                         std::move(outputs))),
        receive_(group_->communicator()->PostReceive(comm::ChannelId::kHost, call_->plan(),
                                                     call_->buffers(), call_)) {}

  bool wait(Milliseconds timeout) override {
    LaunchLazyCollectives();
    Await(timeout);
    return ResultWork::wait(kNoTimeout);
  }

  int sourceRank() const override { return receive_->source; }

 private:
  // A receive advances only while somebody waits for it, and a future has nobody who does.
  void AfterEnd(const std::function<void()>& resolve) override {
    group_->waiters().Start([this, resolve] {  // `resolve` holds this handle
      Await(kNoTimeout);
      resolve();
    });
  }

  void Poll() override {
    Advance([&] { return group_->communicator()->Test(*receive_); });
  }

  void Await(Milliseconds timeout) {
    Advance([&] {
      group_->communicator()->Wait(*receive_,
                                   timeout == kNoTimeout ? std::nullopt : std::optional(timeout));
      return true;
    });
  }

  void Advance(const std::function<bool()>& step) {
    if (has_ended()) return;
    bool done = false;
    std::exception_ptr error = ErrorOf([&] {
      done = step();
      if (done) std::call_once(finished_, [&] { call_->Finish(); });
    });
    if (done || error) Complete(std::move(error));
  }

  std::shared_ptr<Group> group_;
  std::shared_ptr<HostCall> call_;
  std::shared_ptr<comm::Receive> receive_;
  std::once_flag finished_;
};

class LazyReceive final : public ResultWork {
 public:
  LazyReceive(std::shared_ptr<Group> group, Request request)
      : ResultWork(request.outputs),
        group_(std::move(group)),
        receive_(group_->posted_receives().Post(std::move(request))) {}

  bool wait(Milliseconds /*timeout*/) override {
    if (!receive_->is_placed) {
      Translated([&] { group_->communicator(); });  // by now, its name may be another group's
      group_->posted_receives().Place(receive_);
    }
    Complete();
    return true;
  }
  bool isCompleted() override { return wait(kNoTimeout); }
  c10::intrusive_ptr<Future> getFuture() override {
    wait(kNoTimeout);
    return ResultWork::getFuture();
  }
  int sourceRank() const override {
    return receive_->source.defined() ? receive_->source.cpu().item<int>()
                                      : receive_->request.call.peer;
  }

 private:
  std::shared_ptr<Group> group_;
  std::shared_ptr<PostedReceive> receive_;
};

class Combination final : public c10d::Work {
 public:
  explicit Combination(std::vector<WorkPtr> works) : works_(std::move(works)) {}

  bool isCompleted() override {
    return std::ranges::count_if(works_, [](const WorkPtr& work) { return work->isCompleted(); }) ==
           std::ssize(works_);
  }

  bool wait(Milliseconds timeout) override {
    for (const WorkPtr& work : works_) work->wait(timeout);
    return true;
  }

  Tensors result() override { return {}; }

  c10::intrusive_ptr<Future> getFuture() override {
    const c10::TypePtr type = c10::ListType::ofTensors();
    c10::List<c10::intrusive_ptr<Future>> futures(c10::FutureType::create(type));
    for (const WorkPtr& work : works_) futures.push_back(work->getFuture());
    const auto finish = [](Future& all) {
      all.value();  // throws the first failure
      return c10::IValue(Tensors());
    };
    return c10::collectAll(futures)->then(finish, type);
  }

 private:
  std::vector<WorkPtr> works_;
};

}  // namespace

WorkPtr CompletedWork(Tensors results) {
  auto work = c10::make_intrusive<ResultWork>(std::move(results));
  work->Complete();
  return work;
}

WorkPtr QueuedWork(std::shared_ptr<Group> group, std::function<void()> body, Tensors results,
                   Footprint footprint) {
  auto work = c10::make_intrusive<HostWork>(std::move(group), std::move(results));
  work->Submit(std::move(body), std::move(footprint));
  return Registered(std::move(work));
}

WorkPtr HostReceiveWork(std::shared_ptr<Group> group, Call call, Tensors outputs) {
  group->AwaitQueuedUses({}, outputs);
  return Registered(
      c10::make_intrusive<HostReceive>(std::move(group), std::move(call), std::move(outputs)));
}

WorkPtr LazyReceiveWork(std::shared_ptr<Group> group, Request request) {
  auto work = c10::make_intrusive<LazyReceive>(std::move(group), std::move(request));
  // The program may now wait through wait_tensor, which on an XLA tensor never finds a handle.
  if (c10d::allow_inflight_collective_as_graph_input()) work->wait(kNoTimeout);
  return work;
}

WorkPtr CombinedWork(std::vector<WorkPtr> works) {
  return c10::make_intrusive<Combination>(std::move(works));
}

bool HasOpenFutures() { return open_futures != 0; }

}  // namespace xla_coll::pytorch
