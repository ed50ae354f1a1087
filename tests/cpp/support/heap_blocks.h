// Copies of test data in the process's heap, where other ranks can read them.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "comm/shm/heap.h"
#include "support/numbers.h"

namespace xla_coll::test {

class HeapBlocks {
 public:
  HeapBlocks() { comm::Heap::Get().Share(); }
  HeapBlocks(const HeapBlocks&) = delete;
  HeapBlocks& operator=(const HeapBlocks&) = delete;
  ~HeapBlocks() {
    for (const auto block : blocks_) comm::Heap::Get().Unmap(block.data(), block.size());
  }

  // `bytes` must not be empty.
  std::byte* Add(const Bytes& bytes) {
    std::byte* block = comm::Heap::Get().Map(bytes.size());
    std::ranges::copy(bytes, block);
    return blocks_.emplace_back(block, bytes.size()).data();
  }

 private:
  std::vector<std::span<std::byte>> blocks_;
};

}  // namespace xla_coll::test
