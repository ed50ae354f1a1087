#include "comm/net/interfaces.h"

#include <ifaddrs.h>
#include <netdb.h>

#include <array>
#include <climits>
#include <map>
#include <memory>
#include <set>
#include <sstream>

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

std::map<std::string, std::string> InterfacesByAddress() {
  ifaddrs* first = nullptr;
  CheckSystem(getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::map<std::string, std::string> interfaces;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    interfaces[Numeric(each->ifa_addr)] = each->ifa_name;
  }
  interfaces.erase("");
  return interfaces;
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
    if (found != interfaces.end()) return found->second;
  }
  return "lo";
}

}  // namespace

std::string ChooseInterfaces(const std::string& asked) {
  if (asked.empty()) return InterfaceOfHostName();
  std::set<std::string> known;
  for (const auto& [address, name] : InterfacesByAddress()) known.insert(name);
  std::istringstream names(asked);
  for (std::string name; std::getline(names, name, ',');) {
    if (known.contains(name)) continue;
    throw CommError(Cat("GLOO_SOCKET_IFNAME names '", name,
                        "', but the interfaces that have an address are ", Join(known)));
  }
  return asked;
}

}  // namespace xla_coll::comm
