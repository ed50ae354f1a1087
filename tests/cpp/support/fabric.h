// The memory and the sockets of one group, for ranks that are threads or forks of this process.
//
// The ranks of a host share one mapping, as ThreadSanitizer tells memory apart by its address.
#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "comm/communicator.h"

namespace xla_coll::test {

using Timeout = comm::Communicator::Timeout;

class Fabric {
 public:
  // `hosts` has a character for each rank, as in "0011". Members default to 0, 1, 2 and so on.
  explicit Fabric(std::string_view hosts, const std::vector<int>& members = {});

  // Waits for all ranks. The fabric must outlive the communicator.
  std::unique_ptr<comm::Communicator> Join(GroupRank rank, Timeout timeout) const;

  // Breaks the rank's connections to other hosts.
  void Cut(GroupRank rank) const;

 private:
  comm::GroupInfo group_;
  std::map<GroupRank, std::shared_ptr<comm::SharedMemory>> memories_;  // by leader
  std::vector<std::vector<comm::Descriptor>> sockets_;                 // by owner, then by peer
};

}  // namespace xla_coll::test
