// Runs the collectives of a group that spans hosts. Each has one exchange of the bundler, which
// checks the call and carries it whole if it is small. A larger one moves in bulk, and starts to
// send while the check is still under way.
#pragma once

#include "comm/hosts/bulk.h"
#include "comm/hosts/bundler.h"
#include "comm/monitor.h"

namespace xla_coll::comm {

// For one thread at a time.
class Hierarchy {
 public:
  Hierarchy(const GroupInfo& group, const Segment& segment, Channel& channel, Monitor& monitor,
            ChannelId id);

  // On a leader, waits for all other leaders. It touches no shared memory.
  Task<> MeetLeaders(const Activity& activity);

  // Whether the call is a single exchange. It may then be started while earlier such calls are
  // incomplete, and advances whenever they are waited for. Any thread may ask.
  bool MayOverlap(const Plan& plan) const;

  // As Channel::Run. The wire has let go of the buffers once the task has ended, in any way.
  Task<> Run(const Plan& plan, Buffers buffers, const Activity& activity);

 private:
  Task<> RunPass(const Plan& plan, Buffers buffers, const Activity& activity);
  Task<> MoveInBulk(const Call& call, const Pass& pass, Buffers buffers, const Activity& activity);
  Task<> AllReduce(const Plan& plan, Buffers buffers, const Activity& activity);
  Task<> Permute(const Plan& plan, Buffers buffers, const Activity& activity);
  // Checks the call, and runs a pass of it: in the same exchange if it fits, and otherwise in bulk.
  Task<> CheckAndRun(const Plan& plan, const Pass& pass, Buffers buffers, const Activity& activity);
  // Nothing if the pass must move in bulk.
  std::optional<BundleLayout> LayoutOf(const Call& call, const Pass& pass) const;
  // For each rank, its share of a stream. Every host gets the same, however many ranks it has.
  std::vector<Stream> Shares(const Stream& whole, Buffers buffers) const;

  const GroupInfo& group_;
  Monitor& monitor_;
  Topology topology_;
  Bundler bundler_;
  Bulk bulk_;
};

}  // namespace xla_coll::comm
