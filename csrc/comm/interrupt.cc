#include "comm/interrupt.h"

#include <atomic>
#include <csignal>

namespace xla_coll::comm {
namespace {

std::atomic<uint32_t> count;
std::atomic<void (*)(int)> previous_handler;

void OnInterrupt(int signal) {
  ++count;
  previous_handler.load()(signal);
}

}  // namespace

void CountInterrupts() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN ||
      handler == OnInterrupt) {
    return;
  }
  previous_handler = handler;
  action.sa_handler = OnInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

uint32_t InterruptCount() { return count.load(); }

}  // namespace xla_coll::comm
