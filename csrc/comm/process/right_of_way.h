// Gloo's event thread only tries for a connection's lock, and polls again if a caller has it. If it
// has just taken that caller's core, it spins until the scheduler's next tick, some milliseconds.
// On a busy host that happens to every few messages, so we have it yield.
#pragma once

namespace xla_coll::comm {

// While any of these lives, the library's epoll_wait yields its core before it returns an event.
class RightOfWay {
 public:
  // `library` is the name of one that is loaded. Only the first call counts.
  static void ImposeOn(const char* library);

  RightOfWay();
  RightOfWay(const RightOfWay&) = delete;
  RightOfWay& operator=(const RightOfWay&) = delete;
  ~RightOfWay();
};

}  // namespace xla_coll::comm
