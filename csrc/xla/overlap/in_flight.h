// The calls that the running graph has started, and that have not yet ended. Those of one group
// run in the order of their starts, and those of different groups on different threads. The threads
// are kept, since c10d leaks a little for each thread that has ever waited for Gloo.
//
// When a call fails, XLA skips the rest of the graph and frees its buffers. So the groups of all
// other calls in flight are failed too, and XLA hears of the failure only when those have ended.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"

namespace xla_coll::overlap {

class InFlight {
 public:
  using Failure = std::optional<std::string>;
  using Callback = std::function<void(const Failure&)>;

  static InFlight& Get();

  // If so, a call may bypass this class.
  bool idle() const { return idle_; }

  // Returns the call's ticket. Waits only if very many are in flight. Throws CommError if the graph
  // has failed, after which the caller must call Fail.
  int64_t Start(std::shared_ptr<comm::Communicator> group, std::shared_ptr<const comm::Plan> plan,
                std::vector<std::byte*> buffers);

  // Calls back once that call has ended, on any thread, with the graph's failure if it has one.
  void OnEnd(int64_t ticket, Callback callback);
  Failure Await(int64_t ticket);

  // Fails the graph, and returns its first failure once no call is in flight.
  std::string Fail(const std::string& cause);

  // Forgets the failure of the graph that has ended.
  void Reset();

 private:
  struct Call {
    std::shared_ptr<comm::Communicator> group;
    std::shared_ptr<const comm::Plan> plan;
    std::vector<std::byte*> buffers;
    Callback callback;
  };

  [[noreturn]] void Work();
  // These need the lock.
  void End(int64_t ticket, const Failure& failure);
  // Has that many threads look for a ready call. Throws std::system_error if it cannot.
  void Wake(size_t threads);
  void CallBack(std::unique_lock<std::mutex>& lock);
  std::map<int64_t, Call>::iterator OldestOf(const comm::Communicator& group);
  void SetFailure(const std::string& cause);

  std::mutex mutex_;
  std::condition_variable ended_;
  std::map<int64_t, Call> calls_;  // by ticket
  int64_t tickets_ = 0;
  std::deque<int64_t> ready_;  // the tickets whose turn it is, and that no thread has taken
  std::condition_variable has_ready_;
  size_t free_threads_ = 0;
  Failure failure_;
  std::vector<Callback> deferred_;  // of calls that have ended
  std::atomic<bool> idle_ = true;
};

}  // namespace xla_coll::overlap
