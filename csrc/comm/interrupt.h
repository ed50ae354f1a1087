// Lets Ctrl-C end a wait. Python acts on a signal only between bytecodes, and a collective may be
// waiting on a thread of XLA's while Python is blocked on its result.
#pragma once

#include <cstdint>

namespace xla_coll::comm {

// Counts SIGINT from now on, and passes it to the handler that was there. Does nothing unless
// there is one. A handler that the program installs later replaces ours, and waits then go on.
void CountInterrupts();

uint32_t InterruptCount();

}  // namespace xla_coll::comm
