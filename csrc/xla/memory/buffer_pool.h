// Gives XLA its buffers from the heap, where the other ranks of the host can read them. It keeps
// those that XLA frees for the next step, since faulting in fresh results costs several times the
// collective that writes them.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <list>
#include <mutex>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

namespace xla_coll::pjrt {

class BufferPool {
 public:
  // Anything smaller is left to malloc. It is also the alignment of all blocks.
  static constexpr size_t kMinBytes = size_t{2} << 10;
  // Blocks up to this size are rounded up to a power of two, and cut from slabs. A slab is a
  // large block, and becomes a spare one when all of it is free.
  static constexpr size_t kMaxSmallBytes = size_t{64} << 10;

  // The one behind PoolAllocationsOf.
  static BufferPool& Get();
  ~BufferPool();

  // Null if there is no memory.
  void* Allocate(size_t bytes);
  // Returns false if the block is not from this pool.
  bool Release(void* block);

  // Of the large blocks.
  size_t spare_bytes() const { return spare_bytes_; }

 private:
  using Block = std::span<std::byte>;

  // These need the lock.
  std::byte* TakeSmall(size_t bytes);
  std::byte* TakeLarge(size_t bytes);
  void ReturnSmall(Block block);
  void ReturnLarge(Block block);

  std::mutex mutex_;
  std::unordered_map<void*, size_t> live_;

  // The free blocks of each slab. All blocks of a slab have one size.
  std::unordered_map<std::byte*, std::vector<std::byte*>> slabs_;
  // The slabs that have any, by the logarithm of that size.
  std::array<std::set<std::byte*>, std::bit_width(kMaxSmallBytes)> open_slabs_;

  std::list<Block> spare_;  // the most recently used first
  size_t live_bytes_ = 0;
  size_t peak_live_bytes_ = 0;
  size_t spare_bytes_ = 0;
};

// Routes the aligned allocations of one loaded library through a pool. No other code of the process
// is affected. XLA's CPU client has no option for its allocator.
void PoolAllocationsOf(void* library);

// Returns the free pages of malloc's heap to the kernel. Call it for each new graph: the host
// tensors of a new shape fit none of the holes that earlier shapes left, so those would only grow.
void ReleaseFreeHeap();

}  // namespace xla_coll::pjrt
