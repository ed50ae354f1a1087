// How the ranks of a new group find each other, which of them can share memory, and over which
// network they reach the rest.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/bootstrap/roll_call.h"
#include "comm/net/network.h"
#include "comm/shm/shared_memory.h"

namespace xla_coll::comm {

struct Locality {
  bool share_memory = true;
  // Ranks share memory only if they can, and their labels are equal.
  std::string host_label;
  std::optional<ReplicaId> replica;
};

// Connects all ranks of the group. It gets a function that exchanges a text among them, which they
// must call equally often.
using AllGatherText = std::function<std::vector<std::string>(const std::string&)>;
using MakeWire = std::function<std::unique_ptr<Wire>(const AllGatherText&)>;

struct Transports {
  std::shared_ptr<SharedMemory> memory;  // this host's
  std::shared_ptr<Network> network;      // if the group spans hosts
};

// Fills in the group's id, leaders, ports and replicas. It makes a wire only if the group spans
// hosts, and no network of an existing group connects its members. Throws CommError naming the
// ranks that did not come, or the one that failed.
Transports Rendezvous(GroupInfo& group, Store& store, const Locality& locality,
                      const MakeWire& make_wire, Patience patience);

}  // namespace xla_coll::comm
