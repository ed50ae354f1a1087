#include "support/fabric.h"

#include <sys/socket.h>

#include <array>

#include "support/socket_wire.h"

namespace xla_coll::test {

Fabric::Fabric(std::string_view hosts, const std::vector<int>& members, comm::Port port)
    : group_{.name = "test"}, sockets_(hosts.size()) {
  for (GroupRank rank = 0; rank < std::ssize(hosts); ++rank) {
    group_.members.push_back(GlobalRank{members.empty() ? rank : members[rank]});
    group_.leaders.push_back(static_cast<GroupRank>(hosts.find(hosts[rank])));
    group_.ports.push_back(port + rank);
    sockets_[rank].resize(hosts.size());
  }
  for (GroupRank rank = 0; rank < group_.size(); ++rank) {
    group_.rank = rank;
    if (group_.leader() == rank) {
      memories_[rank] = std::make_shared<comm::SharedMemory>(
          comm::SharedMemory::Create("test", comm::Segment::Bytes(group_)));
    }
    for (GroupRank peer = 0; peer < rank && group_.SpansHosts(); ++peer) {
      std::array<int, 2> ends{};
      comm::CheckSystem(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), "socketpair");
      sockets_[rank][peer] = comm::Descriptor(ends[0]);
      sockets_[peer][rank] = comm::Descriptor(ends[1]);
    }
  }
}

std::shared_ptr<comm::Network> Fabric::Connect(GroupRank rank) const {
  if (!group_.SpansHosts()) return nullptr;
  return std::make_shared<comm::Network>(1, group_.members, rank,
                                         std::make_unique<SocketWire>(sockets_[rank]));
}

std::unique_ptr<comm::Communicator> Fabric::Join(GroupRank rank, Timeout timeout,
                                                 std::shared_ptr<comm::Network> network) const {
  comm::GroupInfo group = group_;
  group.rank = rank;
  return std::make_unique<comm::Communicator>(group, memories_.at(group.leader()),
                                              network ? network : Connect(rank), timeout);
}

void Fabric::Cut(GroupRank rank) const {
  for (GroupRank peer = 0; peer < group_.size(); ++peer) {
    if (group_.leaders[peer] != group_.leaders[rank])
      shutdown(sockets_[rank][peer].get(), SHUT_RDWR);
  }
}

}  // namespace xla_coll::test
