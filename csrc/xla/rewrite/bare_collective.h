// Reads XLA's own collective instructions as Calls.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/call.h"
#include "xla/hlo/message.h"

namespace xla_coll::rewrite {

// The process that will run a module.
struct Process {
  GlobalRank rank{};
  int world_size = 1;
  // The name of a group of those ranks.
  std::function<std::string(const std::vector<GlobalRank>&)> connect;
  // Whether it runs a partition of an SPMD module, and not a replica.
  bool is_partition = false;
};

struct BareCollective {
  Call call;
  // Of the replica group that this process is in. A permute has none, so all replicas take part.
  std::vector<GlobalRank> members;
};

// Throws ArgumentError if the instruction communicates in a way that we cannot run.
bool IsCollective(const hlo::Message& instruction);

// The Call describes the arrays as the layouts of `operands` and `results` put them in memory.
// `combiner` is the opcode at the root of the computation that the instruction calls, if any.
BareCollective ReadCollective(const hlo::Message& instruction,
                              const std::vector<hlo::Message>& operands,
                              const std::vector<hlo::Message>& results, std::string_view combiner,
                              const Process& process);

// The same call on the group of `replicas`, for which it was lowered from a call of kind `origin`.
// The permute of a send or a receive becomes that again, since no other rank runs it.
Call WithinGroup(const BareCollective& bare, Kind origin, const Dims& replicas);

}  // namespace xla_coll::rewrite
