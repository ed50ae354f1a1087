#include "comm/bootstrap/rendezvous.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <random>
#include <sstream>

#include "comm/bootstrap/local_socket.h"
#include "comm/process/short_slices.h"
#include "comm/shm/segment.h"

namespace xla_coll::comm {
namespace {

// For the memory, the sockets that hand it over, and what the store or a wire opens meanwhile.
constexpr size_t kSpareDescriptors = 8;
// Between attempts on a leader whose backlog is full.
constexpr std::chrono::milliseconds kConnectPause{1};

// Asking first leaves enough to tell the other ranks. Besides, Gloo aborts the process if it cannot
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

// The networks that this process's groups use. A forked child starts with none.
class Networks {
 public:
  static Networks& Get() {
    static Networks* networks = [] {
      pthread_atfork(nullptr, nullptr, [] { networks = new Networks; });
      return new Networks;
    }();
    return *networks;
  }

  void Add(const std::shared_ptr<Network>& network) {
    const std::lock_guard lock(mutex_);
    std::erase_if(all_, [](const auto& each) { return each.expired(); });
    all_.push_back(network);
  }

  std::vector<std::shared_ptr<Network>> ThatConnect(const GroupInfo& group) {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<Network>> found;
    for (const std::weak_ptr<Network>& each : all_) {
      if (auto network = each.lock(); network && network->Connects(group)) found.push_back(network);
    }
    return found;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Network>> all_;
};

// What a rank tells the others about itself.
struct Address {
  std::string socket;  // reaching it proves that a file can be passed
  uid_t user = 0;
  Port port = 0;
  ReplicaId replica = -1;  // if it is not known
  std::vector<uint64_t> networks;
  std::string host_label;

  std::string Text() const {
    return Cat(socket, " ", user, " ", port, " ", replica, " ", Join(networks, " "), " :",
               host_label);
  }
  static Address Parse(const std::string& text) {
    Address address{.host_label = text.substr(text.find(':') + 1)};
    std::istringstream words(text);
    words >> address.socket >> address.user >> address.port >> address.replica;
    for (uint64_t id = 0; words >> id;) address.networks.push_back(id);
    return address;
  }
};

// Of those that all ranks have, the one with the lowest id, so that all choose the same.
std::shared_ptr<Network> CommonNetwork(std::vector<std::shared_ptr<Network>> own,
                                       const std::vector<Address>& addresses) {
  std::erase_if(own, [&](const auto& network) {
    return std::ranges::any_of(addresses, [&](const Address& address) {
      return std::ranges::count(address.networks, network->id()) == 0;
    });
  });
  return own.empty() ? nullptr : std::ranges::min(own, {}, &Network::id);
}

std::shared_ptr<Network> NewNetwork(const GroupInfo& group, const MakeWire& make_wire,
                                    RollCall& roll_call) {
  std::shared_ptr<Network> network;
  roll_call.Next([&] {
    RequireDescriptors(group.size() + 2 * kSpareDescriptors);
    const ShortSlices for_its_threads;
    auto wire =
        make_wire([&](const std::string& text) { return roll_call.Next([&] { return text; }); });
    network = std::make_shared<Network>(group.id, group.members, group.rank, std::move(wire));
    return "";
  });
  Networks::Get().Add(network);
  return network;
}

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

std::shared_ptr<SharedMemory> FetchMemory(const GroupInfo& group, const Address& leader,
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
                      const MakeWire& make_wire, Patience patience) {
  RollCall roll_call(group, store, std::move(patience));
  const std::vector<std::shared_ptr<Network>> networks = Networks::Get().ThatConnect(group);
  Descriptor listener;
  const auto own_address = [&] {
    RequireDescriptors(kSpareDescriptors);
    std::random_device random;
    Address address{Cat("xla_coll.", random(), ".", random(), ".", random()), geteuid(),
                    Network::NewPort()};
    for (const auto& network : networks) address.networks.push_back(network->id());
    address.host_label = locality.host_label;
    address.replica = locality.replica.value_or(-1);
    if (locality.share_memory) listener = Listen(address.socket);
    return address.Text();
  };
  std::vector<Address> addresses;
  for (const std::string& text : roll_call.Begin(own_address)) {
    const Address& address = addresses.emplace_back(Address::Parse(text));
    group.ports.push_back(address.port);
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
  if (group.SpansHosts()) {
    transports.network = CommonNetwork(networks, addresses);
    if (!transports.network) transports.network = NewNetwork(group, make_wire, roll_call);
  }
  roll_call.End();
  transports.memory = group.leader() == group.rank ? HandOutMemory(group, listener, roll_call)
                                                   : FetchMemory(group, addresses[group.leader()],
                                                                 std::move(to_leader), roll_call);
  return transports;
}

}  // namespace xla_coll::comm
