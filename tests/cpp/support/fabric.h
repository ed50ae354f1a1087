// The memory and the networks of one group, for ranks that are threads of this process, or forks.
//
// The ranks of a host share one mapping, as ThreadSanitizer tells memory apart by its address.
#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "comm/communicator.h"
#include "support/networks.h"

namespace xla_coll::test {

using Timeout = comm::Communicator::Timeout;

class Fabric {
 public:
  // `hosts` has a character for each rank, as in "0011". Members default to 0, 1, 2 and so on.
  // Without `networks`, a group that spans hosts gets its own.
  explicit Fabric(std::string_view hosts, const std::vector<int>& members = {},
                  std::shared_ptr<Networks> networks = nullptr);

  // Waits for all ranks.
  std::unique_ptr<comm::Communicator> Join(GroupRank rank, Timeout timeout) const;

  // For a fork, which needs a network of its own. The fabric must have been given Networks(0).
  std::unique_ptr<comm::Communicator> Join(GroupRank rank, Timeout timeout,
                                           std::shared_ptr<comm::Network> network,
                                           std::vector<comm::NetworkAddress> addresses) const;

  void Cut(GroupRank rank) const { networks_->Cut(rank); }

 private:
  comm::GroupInfo group_;
  std::map<GroupRank, std::shared_ptr<comm::SharedMemory>> memories_;  // by leader
  std::shared_ptr<Networks> networks_;
};

}  // namespace xla_coll::test
