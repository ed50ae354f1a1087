// Runs the collectives of a group that spans hosts. Each starts with one exchange of the bundler,
// which checks the call and carries it whole if it is small. A larger one then moves in bulk.
#pragma once

#include "comm/hosts/bulk.h"
#include "comm/hosts/bundler.h"

namespace xla_coll::comm {

// For one thread at a time.
class Hierarchy {
 public:
  Hierarchy(const GroupInfo& group, Channel& channel, Monitor& monitor, ChannelId id);

  Task<> MeetLeaders(const Activity& activity) { return bundler_.MeetLeaders(activity); }

  // As Channel::Run. The wire has let go of the buffers once the task has ended, in any way.
  Task<> Run(const Plan& plan, Buffers buffers, const Activity& activity);

 private:
  Task<> RunPass(const Plan& plan, Buffers buffers, const Activity& activity);
  Task<> MoveInBulk(const Call& call, const Pass& pass, Buffers buffers, const Activity& activity);
  Task<> AllReduce(const Plan& plan, Buffers buffers, const Activity& activity);
  Task<> Permute(const Plan& plan, Buffers buffers, const Activity& activity);
  // Checks the call, and runs the pass in the same exchange if it fits. Returns whether it did.
  Task<bool> CheckAndTry(const Plan& plan, const Pass* pass, Buffers buffers, const Activity& activity);
  // For each rank, its share of a stream. Every host gets the same, however many ranks it has.
  std::vector<Stream> Shares(const Stream& whole, Buffers buffers) const;

  const GroupInfo& group_;
  Monitor& monitor_;
  Topology topology_;
  Bundler bundler_;
  Bulk bulk_;
};

}  // namespace xla_coll::comm
