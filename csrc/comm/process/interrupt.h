// Lets Ctrl-C end a wait. Python acts on a signal only between bytecodes, and a collective may be
// waiting on a thread of XLA's while Python is blocked on its result.
#pragma once

#include <cstdint>

namespace xla_coll::comm {

// Says whether SIGINT ends waits from now on. If so, a handler of ours goes in front of the present
// one, and passes each signal on to it. Without a present one, the signal keeps its usual effect.
void SetInterruptible(bool interruptible);

// A SIGINT is pending from when it comes until the program takes it, which Python cannot do during
// a long computation. A wait that follows that computation must end too.
bool InterruptIsPending();
void NoteInterruptTaken();

// Lasts for one wait.
class InterruptWatch {
 public:
  InterruptWatch();

  // Whether SIGINT is pending, or has come since construction.
  bool Interrupted() const;

 private:
  uint32_t count_at_start_;
};

}  // namespace xla_coll::comm
