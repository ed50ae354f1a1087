// Unix sockets in the abstract namespace, through which ranks find out that they can share memory,
// and hand it over. Only processes of the same user are talked to.
#pragma once

#include <chrono>
#include <string>

#include "comm/shm/descriptor.h"

namespace xla_coll::comm {

Descriptor Listen(const std::string& name);

struct Connection {
  Descriptor socket;     // empty if it failed, or reached another user
  bool is_busy = false;  // it failed only because the listener's backlog is full
};
// Never waits. The kernel may cap a backlog far below what Listen asks for, at net.core.somaxconn.
Connection TryConnect(const std::string& name);

// Empty if the connection that was waiting is another user's.
Descriptor Accept(const Descriptor& listener);

bool IsReadable(const Descriptor& socket, std::chrono::milliseconds timeout);

void SendFile(const Descriptor& socket, int fd);
Descriptor ReceiveFile(const Descriptor& socket);

}  // namespace xla_coll::comm
