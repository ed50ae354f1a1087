#include "comm/progress/doorbell.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <charconv>
#include <random>

#include "comm/process/per_process.h"

namespace xla_coll::comm {
namespace {

// An abstract name, which goes with its socket.
sockaddr_un SocketName(Doorbell::Address address) {
  constexpr std::string_view kPrefix = "xla_coll.doorbell.";
  sockaddr_un name{.sun_family = AF_UNIX, .sun_path = {}};
  std::to_chars(std::ranges::copy(kPrefix, &name.sun_path[1]).out, std::end(name.sun_path),
                address);
  return name;
}

Doorbell::Address NewAddress() {
  std::random_device random;
  return std::uniform_int_distribution<Doorbell::Address>()(random);
}

}  // namespace

const Doorbell& Doorbell::Own() {
  return PerProcess<Doorbell>([] { return new Doorbell; });
}

Doorbell::Doorbell()
    : address_(NewAddress()),
      socket_(
          CheckSystem(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket")) {
  const sockaddr_un name = SocketName(address_);
  CheckSystem(bind(socket_.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)), "bind");
}

void Doorbell::Reset() const {
  char byte = 0;
  while (recv(socket_.get(), &byte, 1, 0) > 0) {
  }
}

// A full socket is readable already.
void Doorbell::Ring(Address address) const {
  const sockaddr_un name = SocketName(address);
  sendto(socket_.get(), "", 1, MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&name),
         sizeof(name));
}

}  // namespace xla_coll::comm
