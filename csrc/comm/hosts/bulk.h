// Runs large passes across hosts, once the ranks of this host are known to agree. Each rank
// exchanges with its counterparts on the other hosts, and shared memory does the rest, segment by
// segment.
#pragma once

#include <vector>

#include "comm/algorithms/channel.h"
#include "comm/hosts/pipeline.h"
#include "comm/hosts/topology.h"

namespace xla_coll::comm {

// For one thread at a time.
class Bulk {
 public:
  Bulk(const GroupInfo& group, const Topology& topology, Channel& channel, Session& session,
       ChannelId id);

  // A pass that reduces, to each rank or to one. For each reader, its counterpart here combines
  // what this host has for it, and sends that. The reader combines the hosts.
  Task<> Reduce(const Pass& pass, Buffers buffers, const Activity& activity);
  // A pass in which all read what each sends. A rank sends to its counterparts, which pass it on
  // within their hosts.
  Task<> AllGather(const Pass& pass, Buffers buffers, const Activity& activity);
  // The same, if only `root` sends. Its slices flow along a chain or a tree of the hosts.
  Task<> Broadcast(const Pass& pass, GroupRank root, Buffers buffers, const Activity& activity);
  // Any pass that does not reduce, from each writer straight to each reader. Its results must not
  // overwrite what it sends to other ranks.
  Task<> Direct(const Pass& pass, Buffers buffers, const Activity& activity);
  // A pass with streams of one size between all pairs. Where they are short, a counterpart collects
  // those of its host for a reader, and sends them as one.
  Task<> AllToAll(const Pass& pass, Buffers buffers, const Activity& activity);

  Pipeline& pipeline() { return pipeline_; }

 private:
  // How a stream is cut into transfers, when a rank has `peers` for each segment.
  struct Cut {
    Cut(size_t longest, size_t peers, size_t largest_chunk);
    size_t chunk, segments, depth;
  };

  // Copies the caller's addresses into `table_`, with room for one more.
  void SetTable(Buffers buffers);
  // Points that entry at `bytes`, and returns them as a stream.
  Stream ScratchStream(std::span<std::byte> bytes);
  // A pass among the ranks of this host, with empty streams.
  Pass LocalPass(Fanout fanout) const;
  const std::vector<GroupRank>& own_duties() const { return duties_[index_]; }

  const GroupInfo& group_;
  const Topology& topology_;
  Channel& channel_;
  Pipeline pipeline_;
  size_t index_;  // of this rank on its host
  // For each rank of this host, the ranks for which it is the counterpart here. They are in the
  // order of their hosts, starting with the next one, so each list ends with its own rank.
  std::vector<std::vector<GroupRank>> duties_;
  std::vector<std::byte*> table_;
};

}  // namespace xla_coll::comm
