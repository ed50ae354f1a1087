#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

#include "comm/tuning.h"

namespace xla_coll::comm {

// A condition variable that works across processes and needs no mutex, built on a futex.
//
// Whoever makes the awaited condition true must do so with a sequentially consistent store, and
// then call NotifyAll. Either the notifier sees the waiter or the waiter sees the store, so no
// wake-up is lost. While nobody waits, NotifyAll is one load.
class alignas(tuning::kCacheLine) SharedCondition {
 public:
  bool HasWaiters() const { return waiters_.load() != 0 || HasListeners(); }

  // A listener waits elsewhere, and the notifier must wake it there.
  bool HasListeners() const { return listeners_.load() != 0; }
  void CountListeners(int change) { listeners_ += change; }

  void NotifyAll() {
    if (waiters_.load() == 0) return;
    ++notifications_;
    syscall(SYS_futex, &notifications_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Returns true if `ready` holds already. Otherwise sleeps until a notification, a signal or the
  // end of `time`, which is less than a second, and returns false.
  template <typename Ready>
  bool WaitUnless(const Ready& ready, std::chrono::nanoseconds time) {
    struct Waiter {
      std::atomic<uint32_t>& count;
      ~Waiter() { --count; }
    };
    ++waiters_;
    const Waiter waiter{waiters_};
    const uint32_t seen = notifications_.load();
    if (ready()) return true;
    const timespec limit{0, time.count()};
    syscall(SYS_futex, &notifications_, FUTEX_WAIT, seen, &limit, nullptr, 0);
    return false;
  }

 private:
  std::atomic<uint32_t> notifications_;
  std::atomic<uint32_t> waiters_;
  std::atomic<int32_t> listeners_;
};

}  // namespace xla_coll::comm
