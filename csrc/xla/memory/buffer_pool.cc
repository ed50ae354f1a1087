#include "xla/memory/buffer_pool.h"

#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "comm/process/rebind.h"
#include "comm/shm/heap.h"

namespace xla_coll::pjrt {
namespace {

using comm::Heap;

constexpr size_t kSlabBytes = comm::kHugePageBytes;  // which is also their alignment
// Live and spare buffers together stay within the most that was ever live, plus this much.
constexpr size_t kSlackBytes = size_t{64} << 20;

int PooledMemalign(void** block, size_t alignment, size_t bytes) {
  if (bytes < BufferPool::kMinBytes || alignment > BufferPool::kMinBytes) {
    return posix_memalign(block, alignment, bytes);
  }
  *block = BufferPool::Get().Allocate(bytes);
  return *block != nullptr ? 0 : ENOMEM;
}

void PooledFree(void* block) {
  if (block == nullptr) return;
  const bool may_be_pooled = reinterpret_cast<uintptr_t>(block) % BufferPool::kMinBytes == 0;
  if (!may_be_pooled || !BufferPool::Get().Release(block)) std::free(block);
}

}  // namespace

BufferPool& BufferPool::Get() {
  static auto* pool = [] {
    Heap::Get();  // first, so that a fork takes its lock after ours
    const auto unlock = [] { Get().mutex_.unlock(); };
    pthread_atfork([] { Get().mutex_.lock(); }, unlock, unlock);
    return new BufferPool;  // never freed: XLA's threads may outlive static objects
  }();
  return *pool;
}

BufferPool::~BufferPool() {
  for (const Block& block : spare_) Heap::Get().Unmap(block.data(), block.size());
  for (const auto& [slab, free] : slabs_) Heap::Get().Unmap(slab, kSlabBytes);
}

void* BufferPool::Allocate(size_t bytes) {
  const bool is_small = bytes <= kMaxSmallBytes;
  if (is_small) bytes = std::bit_ceil(std::max(bytes, kMinBytes));
  const std::lock_guard lock(mutex_);
  std::byte* address = is_small ? TakeSmall(bytes) : TakeLarge(bytes);
  if (address != nullptr) live_[address] = bytes;
  return address;
}

std::byte* BufferPool::TakeSmall(size_t bytes) {
  std::set<std::byte*>& open = open_slabs_[std::countr_zero(bytes)];
  if (open.empty()) {
    std::byte* slab = TakeLarge(kSlabBytes);
    if (slab == nullptr) return nullptr;
    std::vector<std::byte*>& free = slabs_[slab];
    for (size_t end = kSlabBytes; end != 0; end -= bytes) free.push_back(slab + end - bytes);
    open.insert(slab);
  }
  // Always the same one first, so that the others can drain.
  std::vector<std::byte*>& free = slabs_.at(*open.begin());
  std::byte* address = free.back();
  free.pop_back();
  if (free.empty()) open.erase(open.begin());
  return address;
}

void BufferPool::ReturnSmall(Block block) {
  std::byte* slab = block.data() - reinterpret_cast<uintptr_t>(block.data()) % kSlabBytes;
  std::set<std::byte*>& open = open_slabs_[std::countr_zero(block.size())];
  std::vector<std::byte*>& free = slabs_.at(slab);
  if (free.empty()) open.insert(slab);
  free.push_back(block.data());
  // The last one stays, or a single buffer that comes and goes would have a slab cut each time.
  if (free.size() * block.size() < kSlabBytes || open.size() == 1) return;
  open.erase(slab);
  slabs_.erase(slab);
  ReturnLarge({slab, kSlabBytes});
}

// Not from malloc. In its heap, large blocks whose sizes keep changing leave holes that small,
// long-lived objects pin down, and the process grows with every step.
std::byte* BufferPool::TakeLarge(size_t bytes) {
  std::byte* address = nullptr;
  const auto fits = [&](const Block& block) { return block.size() == bytes; };
  if (const auto spare = std::ranges::find_if(spare_, fits); spare != spare_.end()) {
    address = spare->data();
    spare_bytes_ -= bytes;
    spare_.erase(spare);
  } else {
    const size_t budget = std::max(peak_live_bytes_, live_bytes_ + bytes) + kSlackBytes;
    for (; live_bytes_ + bytes + spare_bytes_ > budget; spare_.pop_back()) {
      Heap::Get().Unmap(spare_.back().data(), spare_.back().size());
      spare_bytes_ -= spare_.back().size();
    }
    address = Heap::Get().Map(bytes);
    if (address == nullptr) return nullptr;
  }
  live_bytes_ += bytes;
  peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
  return address;
}

void BufferPool::ReturnLarge(Block block) {
  live_bytes_ -= block.size();
  spare_bytes_ += block.size();
  spare_.push_front(block);
}

bool BufferPool::Release(void* block) {
  const std::lock_guard lock(mutex_);
  const auto node = live_.extract(block);
  if (node.empty()) return false;
  const Block freed(static_cast<std::byte*>(block), node.mapped());
  freed.size() <= kMaxSmallBytes ? ReturnSmall(freed) : ReturnLarge(freed);
  return true;
}

void ReleaseFreeHeap() { malloc_trim(0); }

void PoolAllocationsOf(void* library) {
  // In this order, so that no pooled block can reach the real free.
  comm::Rebind(library, "free", reinterpret_cast<void*>(&PooledFree));
  comm::Rebind(library, "posix_memalign", reinterpret_cast<void*>(&PooledMemalign));
}

}  // namespace xla_coll::pjrt
