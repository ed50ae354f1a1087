#include "comm/net/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <array>
#include <climits>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <thread>

#include "comm/shm/descriptor.h"

namespace xla_coll::comm {
namespace {

// Empty unless it is an internet address.
std::string Numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
    getnameinfo(address, sizeof(sockaddr_storage), text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
  }
  return text.data();
}

struct Interface {
  std::string name;
  bool is_running = false;
};

std::map<std::string, Interface> InterfacesByAddress() {
  ifaddrs* first = nullptr;
  CheckSystem(getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::map<std::string, Interface> interfaces;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    interfaces[Numeric(each->ifa_addr)] = {each->ifa_name, (each->ifa_flags & IFF_RUNNING) != 0};
  }
  interfaces.erase("");
  return interfaces;
}

// UCX takes only one that is running, which the kernel may say a second after its link came up.
void AwaitRunning(const std::string& name) {
  constexpr std::chrono::seconds kPatience{2};
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (true) {
    std::set<std::string> known;
    for (const auto& [address, interface] : InterfacesByAddress()) {
      if (interface.name == name && interface.is_running) return;
      known.insert(interface.name);
    }
    if (!known.contains(name)) {
      throw CommError(Cat("GLOO_SOCKET_IFNAME names '", name,
                          "', but the interfaces that have an address are ", Join(known)));
    }
    if (std::chrono::steady_clock::now() > deadline) {
      throw CommError(Cat("the interface ", name, " is down. GLOO_SOCKET_IFNAME chooses another"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

std::string InterfaceOfHostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(name.data(), nullptr, &hints, &first) != 0) return "lo";
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  const auto interfaces = InterfacesByAddress();
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    const auto found = interfaces.find(Numeric(each->ai_addr));
    if (found != interfaces.end()) return found->second.name;
  }
  return "lo";
}

}  // namespace

std::string ChooseInterfaces(const std::string& asked) {
  std::string chosen = asked.empty() ? InterfaceOfHostName() : asked;
  std::istringstream names(chosen);
  for (std::string name; std::getline(names, name, ',');) AwaitRunning(name);
  return chosen;
}

}  // namespace xla_coll::comm
