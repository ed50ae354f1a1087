#include "comm/process/interrupt.h"

#include <pthread.h>

#include <atomic>
#include <csignal>

namespace xla_coll::comm {
namespace {

std::atomic<bool> enabled;
std::atomic<bool> pending;
std::atomic<uint32_t> count;
std::atomic<void (*)(int)> next_handler;

void OnInterrupt(int signal) {
  if (enabled) {
    pending = true;
    ++count;
  }
  next_handler.load()(signal);
}

struct sigaction PresentAction() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  return action;
}

void ChainTo(struct sigaction action) {
  next_handler = action.sa_handler;
  action.sa_handler = OnInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

void SetInterruptible(bool interruptible) {
  // A forked child does not inherit signals.
  [[maybe_unused]] static const int watching_forks =
      pthread_atfork(nullptr, nullptr, NoteInterruptTaken);
  pending = false;
  const struct sigaction action = PresentAction();
  const auto handler = action.sa_handler;
  const bool is_plain_function =
      (action.sa_flags & SA_SIGINFO) == 0 && handler != SIG_DFL && handler != SIG_IGN;
  enabled = interruptible && is_plain_function;
  if (enabled && handler != OnInterrupt) ChainTo(action);
}

bool InterruptIsPending() { return pending; }

void NoteInterruptTaken() { pending = false; }

InterruptWatch::InterruptWatch() : count_at_start_(count) {}

bool InterruptWatch::Interrupted() const {
  if (enabled) {
    // A library that saved the handler before we chained to it may have put it back since.
    const struct sigaction action = PresentAction();
    if (action.sa_handler == next_handler) ChainTo(action);
  }
  return pending || count != count_at_start_;
}

}  // namespace xla_coll::comm
