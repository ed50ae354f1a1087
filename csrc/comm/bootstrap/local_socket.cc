#include "comm/bootstrap/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "core/limits.h"

namespace xla_coll::comm {
namespace {

sockaddr_un AbstractAddress(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

Descriptor NewSocket(int flags = 0) {
  return Descriptor(CheckSystem(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0), "socket"));
}

Descriptor IfSameUser(Descriptor socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  CheckSystem(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "getsockopt");
  return peer.uid == geteuid() ? std::move(socket) : Descriptor();
}

// One byte, and room for one descriptor.
struct FileMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

Descriptor Listen(const std::string& name) {
  Descriptor listener = NewSocket();
  const sockaddr_un address = AbstractAddress(name);
  CheckSystem(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
              "bind");
  CheckSystem(listen(listener.get(), kMaxRanks), "listen");
  return listener;
}

Connection TryConnect(const std::string& name) {
  Descriptor socket = NewSocket(SOCK_NONBLOCK);
  const sockaddr_un address = AbstractAddress(name);
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    return {Descriptor(), errno == EAGAIN};
  }
  return {IfSameUser(std::move(socket))};
}

Descriptor Accept(const Descriptor& listener) {
  return IfSameUser(
      Descriptor(CheckSystem(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept")));
}

bool IsReadable(const Descriptor& socket, std::chrono::milliseconds timeout) {
  pollfd request{socket.get(), POLLIN, 0};
  return poll(&request, 1, static_cast<int>(timeout.count())) > 0;
}

void SendFile(const Descriptor& socket, int fd) {
  FileMessage message;
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(sizeof(fd));
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(control), &fd, sizeof(fd));
  CheckSystem(sendmsg(socket.get(), &message.header, MSG_NOSIGNAL), "handing over shared memory");
}

Descriptor ReceiveFile(const Descriptor& socket) {
  FileMessage message;
  const ssize_t received = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  const cmsghdr* control = received > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (control == nullptr) return Descriptor();
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(control), sizeof(fd));
  return Descriptor(fd);
}

}  // namespace xla_coll::comm
