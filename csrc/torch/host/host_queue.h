#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/registry.h"
#include "torch/host/footprint.h"

namespace xla_coll::pytorch {

// Runs a group's host collectives one at a time, in the order in which they were called. A worker
// thread takes the asynchronous ones, unless whoever waits for one gets there first.
//
// A future's callbacks have a turn in that order too, and the calls that they make run at once. So
// those calls have the same place as on a rank whose future was complete when it got its callbacks.
class HostQueue : public std::enable_shared_from_this<HostQueue> {
 public:
  // `call` must not throw. Returns a ticket for RunThrough.
  uint64_t Submit(std::function<void()> call, Footprint footprint);
  // Has a worker run `callbacks`, which must not throw. Their turn ends early if they wait for a
  // later job. If they hold one up until Ctrl-C or the timeout, `group` fails.
  uint64_t SubmitCallbacks(std::function<void()> callbacks, std::shared_ptr<comm::Group> group);
  bool idle() const { return finished_ == submitted_; }
  // The ticket of the last unfinished job that conflicts with `footprint`.
  std::optional<uint64_t> LastConflict(const Footprint& footprint);
  // Returns once that job has run.
  void RunThrough(uint64_t ticket);
  // Runs `body` on this thread, after all that was submitted. It may throw.
  void RunNow(const std::function<void()>& body);

  // Runs what is left, and ends the workers, which keep the queue alive until then.
  void Stop();

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Job {
    std::function<void()> run;
    std::shared_ptr<comm::Group> callbacks_of;  // null for a call
  };
  struct CallbackTurn {
    std::thread::id thread;
    std::shared_ptr<comm::Group> group;
  };

  uint64_t Push(Job job, Footprint footprint);
  void Work();
  void WakeWorker();
  void RunFront(Lock& lock);
  void RunThrough(uint64_t ticket, Lock& lock);
  // Runs `body` without the lock, and keeps all else from running meanwhile.
  void RunAlone(const std::function<void()>& body, Lock& lock);
  bool HasCallbackTurn() const { return turn_ && turn_->thread == std::this_thread::get_id(); }
  void EndCallbackTurn();
  // Returns when anything changes.
  void AwaitChange(Lock& lock);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable has_work_;
  std::deque<Job> jobs_;
  std::deque<Footprint> footprints_;  // of the jobs, and of the one that is running
  std::atomic<uint64_t> submitted_ = 0;
  std::atomic<uint64_t> finished_ = 0;
  bool busy_ = false;
  std::optional<CallbackTurn> turn_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
  size_t workers_in_callbacks_ = 0;
};

}  // namespace xla_coll::pytorch
