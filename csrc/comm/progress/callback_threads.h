// Runs what follows a request: the callbacks of a future, or the rest of a graph. Those may block
// or need Python's lock, so the progress thread must not run them.
//
// There are a few threads at most, unless all of them stay blocked while more callbacks wait.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "comm/progress/wait.h"

namespace xla_coll::comm {

using Callback = std::function<void()>;

class CallbackThreads {
 public:
  // `callback` must not throw. Returns whether a thread is free for it.
  bool Post(Callback callback);

  // Adds a thread if none has taken a callback for a while. Returns whether any callback waits.
  bool Unblock();

 private:
  // Needs the lock.
  bool AddThread();
  [[noreturn]] void Work();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Callback> callbacks_;
  size_t threads_ = 0;
  size_t idle_ = 0;
  Clock::time_point last_taken_;
};

}  // namespace xla_coll::comm
