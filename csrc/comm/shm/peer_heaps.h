// The heaps of other ranks, mapped for reading. All groups of a process share one mapping of each.
//
// A mapping keeps the whole heap in memory, also once its owner has died. So while there is any, a
// thread looks for owners that are gone, and drops theirs.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "comm/shm/heap.h"

namespace xla_coll::comm {

// Any thread may call. A forked child has none.
class PeerHeaps {
 public:
  // Points to the start of a heap, and keeps it mapped. Hold it only while reading.
  using View = std::shared_ptr<std::byte>;

  static PeerHeaps& Get();

  // Null if this process may not map the heap, cannot see its owner, or has a limit on its address
  // space.
  View Find(const HeapName& name);

 private:
  struct Mapped {
    HeapName name;
    View view;
  };

  void Watch();

  std::mutex mutex_;
  std::map<std::pair<int32_t, uint64_t>, Mapped> heaps_;  // by process and inode
  bool is_watching_ = false;
};

}  // namespace xla_coll::comm
