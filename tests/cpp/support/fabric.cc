#include "support/fabric.h"

namespace xla_coll::test {

Fabric::Fabric(std::string_view hosts, const std::vector<int>& members,
               std::shared_ptr<Networks> networks)
    : group_{.name = "test"} {
  for (GroupRank rank = 0; rank < std::ssize(hosts); ++rank) {
    group_.members.push_back(GlobalRank{members.empty() ? rank : members[rank]});
    group_.leaders.push_back(static_cast<GroupRank>(hosts.find(hosts[rank])));
  }
  for (GroupRank rank = 0; rank < group_.size(); ++rank) {
    group_.rank = rank;
    if (group_.leader() != rank) continue;
    memories_[rank] = std::make_shared<comm::SharedMemory>(
        comm::SharedMemory::Create("test", comm::Segment::Bytes(group_)));
  }
  if (!group_.SpansHosts()) return;
  networks_ = networks ? std::move(networks) : std::make_shared<Networks>(group_.size());
  group_.addresses = networks_->Reserve();
}

std::unique_ptr<comm::Communicator> Fabric::Join(GroupRank rank, Timeout timeout) const {
  return Join(rank, timeout, networks_ ? (*networks_)[rank] : nullptr, group_.addresses);
}

std::unique_ptr<comm::Communicator> Fabric::Join(
    GroupRank rank, Timeout timeout, std::shared_ptr<comm::Network> network,
    std::vector<comm::NetworkAddress> addresses) const {
  comm::GroupInfo group = group_;
  group.rank = rank;
  group.addresses = std::move(addresses);
  return std::make_unique<comm::Communicator>(group, memories_.at(group.leader()),
                                              std::move(network), timeout);
}

}  // namespace xla_coll::test
