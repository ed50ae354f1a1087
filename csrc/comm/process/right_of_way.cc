#include "comm/process/right_of_way.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>

#include <atomic>

#include "comm/process/rebind.h"

namespace xla_coll::comm {
namespace {

std::atomic<int> ways_claimed;

int YieldingEpollWait(int fd, epoll_event* events, int capacity, int timeout) {
  const int count = epoll_wait(fd, events, capacity, timeout);
  if (count > 0 && ways_claimed.load(std::memory_order_relaxed) != 0) sched_yield();
  return count;
}

}  // namespace

void RightOfWay::ImposeOn(const char* library) {
  [[maybe_unused]] static const int imposed = [&] {
    if (void* loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD)) {
      Rebind(loaded, "epoll_wait", reinterpret_cast<void*>(&YieldingEpollWait));
    }
    return pthread_atfork(nullptr, nullptr, [] { ways_claimed = 0; });
  }();
}

RightOfWay::RightOfWay() { ++ways_claimed; }

RightOfWay::~RightOfWay() { --ways_claimed; }

}  // namespace xla_coll::comm
