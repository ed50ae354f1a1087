#pragma once

#include "comm/net/transfer.h"
#include "comm/progress/wait.h"

namespace xla_coll::comm {

// Is over once a transfer is complete. `gathering` is as in Awaited.
class Completion final : public Wait {
 public:
  Completion(const Transfer& transfer, const Activity& activity, bool gathering = false)
      : Wait(Signal::kOwn, activity, {.peer = transfer.peer, .gathering = gathering}),
        transfer_(transfer) {}

  bool IsOver() override { return transfer_.IsComplete(); }

 private:
  const Transfer& transfer_;
};

}  // namespace xla_coll::comm
