// Translates ranks to replicas. HLO names a process by its device's replica id, and a launcher
// numbers the processes without knowing which device each will get.
//
// A process that knows its replica when a group is made says so then. But making a group must not
// start XLA, so any other writes it to the group's store once XLA has started. An accelerator's
// runtime starts in all processes together, so their peers hardly wait for that.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "comm/communicator.h"

namespace xla_coll::pytorch {

// The XLA device of this process.
struct Device {
  ReplicaId replica = 0;
  int replica_count = 1;
  bool reduces_in_float32 = false;  // as in lowering::Target

  // The Python package gives this. It takes the GIL, and starts XLA if need be.
  static void SetSource(std::function<Device(const std::string& op)> describe);
  // The first call tells the peers in all groups.
  static Device Get(std::string_view op);
  // Empty until XLA is known to have started.
  static std::optional<ReplicaId> KnownReplica();
};

// The replicas of one group's members.
class Replicas {
 public:
  // The process group keeps the store alive.
  explicit Replicas(const c10::intrusive_ptr<c10d::Store>& store) : store_(store) {}

  void Publish(const comm::GroupInfo& group, ReplicaId own) const;

  // By group rank. It waits for members that have yet to start XLA, and fails the group if they do
  // not, or if the members are not distinct replicas of one job.
  std::vector<ReplicaId> Get(comm::Communicator& communicator, std::string_view op);

 private:
  ReplicaId Await(comm::Communicator& communicator, GroupRank member) const;

  c10::weak_intrusive_ptr<c10d::Store> store_;
  std::mutex mutex_;
  std::vector<ReplicaId> known_;  // all or none
};

}  // namespace xla_coll::pytorch
