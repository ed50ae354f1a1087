// Wakes a process's progress thread, from any process of its host. That thread waits for several
// groups and for the wire at once, so it cannot sleep on a futex as other waiters do.
#pragma once

#include <cstdint>

#include "comm/shm/descriptor.h"

namespace xla_coll::comm {

class Doorbell {
 public:
  using Address = uint64_t;

  // This process's. A forked child has a new one. Throws CommError if it cannot be made.
  static const Doorbell& Own();

  Address address() const { return address_; }
  // Readable once this doorbell has been rung, and until Reset.
  int descriptor() const { return socket_.get(); }
  void Reset() const;

  // Rings any doorbell, without waiting. It does nothing if that one's process has ended.
  void Ring(Address address) const;

 private:
  Doorbell();

  Address address_;
  Descriptor socket_;
};

}  // namespace xla_coll::comm
