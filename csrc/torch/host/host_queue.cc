#include "torch/host/host_queue.h"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "comm/process/interrupt.h"

namespace xla_coll::pytorch {
namespace {

thread_local const HostQueue* own_queue = nullptr;  // of a worker

}  // namespace

uint64_t HostQueue::Submit(std::function<void()> call, Footprint footprint) {
  Lock lock(mutex_);
  if (!HasCallbackTurn()) return Push({std::move(call)}, std::move(footprint));
  RunAlone(call, lock);
  lock.unlock();  // freeing the call's tensors may need Python's lock
  return 0;
}

uint64_t HostQueue::SubmitCallbacks(std::function<void()> callbacks,
                                    std::shared_ptr<comm::Group> group) {
  Lock lock(mutex_);
  if (HasCallbackTurn()) EndCallbackTurn();  // it wants the future of a later call
  if (!stopping_) return Push({std::move(callbacks), std::move(group)}, Footprint());
  RunThrough(submitted_, lock);
  lock.unlock();
  callbacks();
  return 0;
}

uint64_t HostQueue::Push(Job job, Footprint footprint) {
  jobs_.push_back(std::move(job));
  footprints_.push_back(std::move(footprint));
  WakeWorker();
  return ++submitted_;
}

void HostQueue::WakeWorker() {
  if (jobs_.empty() || stopping_) return;
  // One must be free, to watch the callbacks or to go on if their turn ends early.
  if (workers_in_callbacks_ == workers_.size()) {
    workers_.emplace_back(&HostQueue::Work, shared_from_this());
  }
  has_work_.notify_one();
}

void HostQueue::Work() {
  own_queue = this;
  Lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return stopping_ || (!busy_ && !jobs_.empty()); });
    if (stopping_) return;
    turn_ ? AwaitChange(lock) : RunFront(lock);
  }
}

std::optional<uint64_t> HostQueue::LastConflict(const Footprint& footprint) {
  const std::lock_guard lock(mutex_);
  if (HasCallbackTurn()) return std::nullopt;  // all jobs come later
  for (size_t count = footprints_.size(); count != 0; --count) {
    if (footprints_[count - 1].ConflictsWith(footprint)) return finished_ + count;
  }
  return std::nullopt;
}

void HostQueue::RunAlone(const std::function<void()>& body, Lock& lock) {
  busy_ = true;
  lock.unlock();
  const auto release = c10::make_scope_exit([&] {
    lock.lock();
    busy_ = false;
    changed_.notify_all();
    WakeWorker();
  });
  body();
}

void HostQueue::RunFront(Lock& lock) {
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  if (!job.callbacks_of) RunAlone(job.run, lock);
  footprints_.pop_front();
  ++finished_;
  if (job.callbacks_of) {
    turn_ = {std::this_thread::get_id(), job.callbacks_of};
    ++workers_in_callbacks_;
    changed_.notify_all();
    WakeWorker();
    lock.unlock();
    job.run();
    lock.lock();
    --workers_in_callbacks_;
    if (HasCallbackTurn()) EndCallbackTurn();
  }
  // Freeing the job's tensors may need Python's lock.
  lock.unlock();
  job = {};
  lock.lock();
}

void HostQueue::EndCallbackTurn() {
  turn_.reset();
  changed_.notify_all();
  WakeWorker();
}

void HostQueue::AwaitChange(Lock& lock) {
  // A call keeps its own deadline.
  if (busy_ || !turn_) return changed_.wait(lock);
  const auto start = std::chrono::steady_clock::now();
  const comm::InterruptWatch interrupts;
  while (changed_.wait_for(lock, comm::tuning::kWatchInterval) == std::cv_status::timeout &&
         !busy_ && turn_) {
    const auto communicator = turn_->group->communicator();
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    const bool is_overdue = waited > communicator->timeout();
    if (!is_overdue && !interrupts.Interrupted()) continue;
    const comm::GroupInfo& group = communicator->group();
    communicator->Abort(
        Cat("on ", group.Mention({group.rank}), ", a call of group '", group.name,
            "' waited for the callback of an earlier future, until ",
            is_overdue ? "it timed out; a callback must not wait for a later future of its group"
                       : "it was interrupted"));
    return EndCallbackTurn();
  }
}

void HostQueue::RunThrough(uint64_t ticket, Lock& lock) {
  if (finished_ < ticket && HasCallbackTurn()) EndCallbackTurn();
  while (finished_ < ticket) {
    const bool must_wait = busy_ || turn_ || jobs_.front().callbacks_of;
    must_wait ? AwaitChange(lock) : RunFront(lock);
  }
}

void HostQueue::RunThrough(uint64_t ticket) {
  Lock lock(mutex_);
  RunThrough(ticket, lock);
}

void HostQueue::RunNow(const std::function<void()>& body) {
  Lock lock(mutex_);
  if (!HasCallbackTurn()) {
    RunThrough(submitted_, lock);
    while (busy_ || turn_) AwaitChange(lock);
  }
  RunAlone(body, lock);
}

void HostQueue::Stop() {
  Lock lock(mutex_);
  if (HasCallbackTurn()) EndCallbackTurn();
  while (finished_ < submitted_ || turn_) {
    turn_ ? AwaitChange(lock) : RunThrough(submitted_, lock);
  }
  stopping_ = true;
  std::vector<std::thread> workers = std::exchange(workers_, {});
  lock.unlock();
  has_work_.notify_all();
  // A callback may destroy its own group.
  for (std::thread& worker : workers) own_queue == this ? worker.detach() : worker.join();
}

}  // namespace xla_coll::pytorch
