#include "comm/bootstrap/rendezvous.h"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <map>
#include <random>
#include <sstream>

#include "comm/bootstrap/local_socket.h"
#include "comm/process/per_process.h"
#include "comm/shm/segment.h"

namespace xla_coll::comm {
namespace {

// For the memory, the sockets that hand it over, and what the store or a wire opens meanwhile.
constexpr size_t kSpareDescriptors = 8;
// Between attempts on a leader whose backlog is full.
constexpr std::chrono::milliseconds kConnectPause{1};

// Asking first leaves enough to tell the other ranks. Besides, UCX stops listening if it cannot
// accept a connection.
void RequireDescriptors(size_t count) {
  std::vector<Descriptor> held;
  while (held.size() < count && held.emplace_back(eventfd(0, EFD_CLOEXEC))) {
  }
  if (held.back()) return;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  throw CommError(Cat("the process is running out of file descriptors: the group needs ", count,
                      " more, and the limit is ", limit.rlim_cur,
                      ". Raise it (ulimit -n), or destroy the groups that you no longer use"));
}

// The network that this process's groups share, for as long as any lives. A forked child starts
// without one. Ranks that are threads of one process have one each.
std::shared_ptr<Network> SharedNetwork(const GroupInfo& group, const WireOptions& options) {
  struct Networks {
    std::mutex mutex;
    std::map<std::pair<GlobalRank, std::string>, std::weak_ptr<Network>> all;
  };
  auto& networks = PerProcess<Networks>([] { return new Networks; });
  const std::lock_guard lock(networks.mutex);
  std::weak_ptr<Network>& known = networks.all[{group.members[group.rank], options.interfaces}];
  std::shared_ptr<Network> network = known.lock();
  if (network && !network->HasLostAnyPeer()) return network;
  RequireDescriptors(group.size() + 3 * kSpareDescriptors);
  known = network = std::make_shared<Network>(options);
  return network;
}

// Fills in the group's addresses. It connects to nobody.
std::shared_ptr<Network> JoinNetwork(GroupInfo& group, const WireOptions& options,
                                     RollCall& roll_call) {
  std::shared_ptr<Network> network;
  NetworkAddress own;
  const auto own_address = [&] {
    network = SharedNetwork(group, options);
    own = network->Reserve();
    return Cat(own.network, " ", own.port, " :", own.wire);
  };
  try {
    for (const std::string& text : roll_call.Next(own_address)) {
      NetworkAddress& address = group.addresses.emplace_back();
      std::istringstream(text) >> address.network >> address.port;
      address.wire = text.substr(text.find(':') + 1);
    }
  } catch (const std::exception&) {
    if (network) network->Release(own.port);
    throw;
  }
  return network;
}

// How the ranks of a host find each other.
struct LocalAddress {
  std::string socket;  // reaching it proves that a file can be passed
  uid_t user = 0;
  ReplicaId replica = -1;  // if it is not known
  std::string host_label;

  std::string Text() const { return Cat(socket, " ", user, " ", replica, " :", host_label); }
  static LocalAddress Parse(const std::string& text) {
    LocalAddress address{.host_label = text.substr(text.find(':') + 1)};
    std::istringstream(text) >> address.socket >> address.user >> address.replica;
    return address;
  }
};

std::shared_ptr<SharedMemory> HandOutMemory(const GroupInfo& group, const Descriptor& listener,
                                            RollCall& roll_call) {
  auto memory =
      std::make_shared<SharedMemory>(SharedMemory::Create("xla_coll", Segment::Bytes(group)));
  for (size_t waiting = group.RanksLedBy(group.rank).size() - 1; waiting != 0;) {
    roll_call.Await([&] { return IsReadable(listener, tuning::kWatchInterval); });
    if (const Descriptor follower = Accept(listener)) {
      SendFile(follower, memory->fd());
      --waiting;
    }
  }
  return memory;
}

std::shared_ptr<SharedMemory> FetchMemory(const GroupInfo& group, const LocalAddress& leader,
                                          Connection to_leader, RollCall& roll_call) {
  roll_call.Await([&] {
    if (!to_leader.is_busy) {
      return !to_leader.socket || IsReadable(to_leader.socket, tuning::kWatchInterval);
    }
    std::this_thread::sleep_for(kConnectPause);
    to_leader = TryConnect(leader.socket);
    return false;
  });
  Descriptor file = to_leader.socket ? ReceiveFile(to_leader.socket) : Descriptor();
  if (!file) {
    roll_call.Fail(Cat(group.Mention({group.leader()}), " could not provide shared memory"));
  }
  return std::make_shared<SharedMemory>(std::move(file));
}

}  // namespace

Transports Rendezvous(GroupInfo& group, Store& store, const Locality& locality,
                      const WireOptions& wire, Patience patience) {
  RollCall roll_call(group, store, std::move(patience));
  Descriptor listener;
  const auto own_address = [&] {
    RequireDescriptors(kSpareDescriptors);
    std::random_device random;
    const LocalAddress address{Cat("xla_coll.", random(), ".", random(), ".", random()), geteuid(),
                               locality.replica.value_or(-1), locality.host_label};
    if (locality.share_memory) listener = Listen(address.socket);
    return address.Text();
  };
  std::vector<LocalAddress> addresses;
  for (const std::string& text : roll_call.Begin(own_address)) {
    const LocalAddress& address = addresses.emplace_back(LocalAddress::Parse(text));
    group.replicas.push_back(address.replica < 0 ? std::nullopt : std::optional(address.replica));
  }

  Connection to_leader;
  const auto own_leader = [&] {
    GroupRank leader = locality.share_memory ? 0 : group.rank;
    for (; leader < group.rank; ++leader) {
      if (addresses[leader].host_label != locality.host_label) continue;
      to_leader = TryConnect(addresses[leader].socket);
      // A leader accepts only after this exchange, but a full backlog shows that it can be reached.
      if (to_leader.socket || (to_leader.is_busy && addresses[leader].user == geteuid())) break;
    }
    return Cat(leader);
  };
  for (const std::string& text : roll_call.Next(own_leader))
    group.leaders.push_back(std::stoi(text));

  Transports transports;
  if (group.SpansHosts()) transports.network = JoinNetwork(group, wire, roll_call);
  roll_call.End();
  transports.memory = group.leader() == group.rank ? HandOutMemory(group, listener, roll_call)
                                                   : FetchMemory(group, addresses[group.leader()],
                                                                 std::move(to_leader), roll_call);
  return transports;
}

}  // namespace xla_coll::comm
