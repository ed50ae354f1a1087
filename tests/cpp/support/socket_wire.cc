#include "support/socket_wire.h"

#include <sys/socket.h>

namespace xla_coll::test {
namespace {

void WriteAll(int socket, const void* data, size_t bytes) {
  if (send(socket, data, bytes, MSG_NOSIGNAL) != static_cast<ssize_t>(bytes)) {
    throw CommError("the connection broke");
  }
}

void ReadAll(int socket, void* data, size_t bytes) {
  if (recv(socket, data, bytes, MSG_WAITALL) != static_cast<ssize_t>(bytes)) {
    throw CommError("the connection broke");
  }
}

}  // namespace

SocketWire::SocketWire(const std::vector<comm::Descriptor>& sockets)
    : sockets_(sockets), writer_([this] {
        for (Task write = Dequeue(); write.valid(); write = Dequeue()) write();
      }) {}

SocketWire::~SocketWire() {
  Abort();
  Enqueue({});
  writer_.join();
}

void SocketWire::Enqueue(Task task) {
  const std::lock_guard lock(mutex_);
  writes_.push_back(std::move(task));
  queued_.notify_one();
}

SocketWire::Task SocketWire::Dequeue() {
  std::unique_lock lock(mutex_);
  queued_.wait(lock, [&] { return !writes_.empty(); });
  Task task = std::move(writes_.front());
  writes_.pop_front();
  return task;
}

std::function<void()> SocketWire::Send(GroupRank peer, std::span<std::byte> message) {
  Task write([socket = sockets_[peer].get(), message] {
    const size_t size = message.size();
    WriteAll(socket, &size, sizeof(size));
    WriteAll(socket, message.data(), size);
  });
  const std::shared_future<void> written = write.get_future();
  Enqueue(std::move(write));
  return [written] { written.get(); };
}

void SocketWire::Receive(GroupRank peer, std::span<std::byte> buffer) {
  size_t size = 0;
  ReadAll(sockets_[peer].get(), &size, sizeof(size));
  if (size > buffer.size()) throw CommError("a message is larger than its buffer");
  ReadAll(sockets_[peer].get(), buffer.data(), size);
}

void SocketWire::Abort() {
  for (const comm::Descriptor& socket : sockets_) {
    if (socket) shutdown(socket.get(), SHUT_RDWR);
  }
}

}  // namespace xla_coll::test
