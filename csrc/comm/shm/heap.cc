#include "comm/shm/heap.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <bit>

#include "comm/shm/shared_memory.h"

namespace xla_coll::comm {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack
// The file doubles from this size, and its readers map it again each time.
constexpr size_t kMinFileBytes = size_t{16} << 20;
// Linux gives a process about 65,000 mappings. It merges private ones, but not those of our file.
constexpr size_t kMaxSharedBlocks = 16384;

constexpr size_t AlignUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

constexpr size_t AlignmentFor(size_t bytes) {
  return bytes < Heap::kHugePage ? Heap::kPage : Heap::kHugePage;
}

// As mmap, but aligned for huge pages, and null on failure.
std::byte* MapAligned(size_t bytes, int protection, int flags, int fd, size_t offset) {
  const size_t alignment = AlignmentFor(bytes);
  const size_t padding = alignment - Heap::kPage;
  void* room = mmap(nullptr, bytes + padding, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  const size_t head = -reinterpret_cast<uintptr_t>(room) % alignment;
  std::byte* block = static_cast<std::byte*>(room) + head;
  if (head != 0) munmap(room, head);
  if (head != padding) munmap(block + bytes, padding - head);
  if (mmap(block, bytes, protection, flags | MAP_FIXED, fd, static_cast<off_t>(offset)) == block) {
    return block;
  }
  munmap(block, bytes);
  return nullptr;
}

bool Fallocate(const Descriptor& file, int mode, size_t offset, size_t bytes) {
  return TEMP_FAILURE_RETRY(fallocate(file.get(), mode, static_cast<off_t>(offset),
                                      static_cast<off_t>(bytes))) == 0;
}

}  // namespace

Heap& Heap::Get() {
  static auto* heap = new Heap;  // never freed: XLA's threads may outlive static objects
  return *heap;
}

Heap::Heap() {
  pthread_atfork([] { Get().mutex_.lock(); }, [] { Get().mutex_.unlock(); },
                 [] { Get().AfterForkInChild(); });
}

void Heap::AfterForkInChild() {
  for (const auto& [block, range] : blocks_) {
    const auto offset = static_cast<off_t>(range.offset);
    constexpr int kFlags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(block, range.bytes, kReadWrite, kFlags, file_.get(), offset) != block) {
      mprotect(block, range.bytes, PROT_READ);
    }
  }
  blocks_.clear();
  holes_.clear();
  name_ = {};
  file_ = Descriptor();
  mutex_.unlock();
}

void Heap::Share() {
  const std::lock_guard lock(mutex_);
  if (file_) return;
  file_ = SharedMemory::Create("xla_coll heap", 0);
  struct stat status{};
  CheckSystem(fstat(file_.get(), &status), "fstat");
  name_ = {getpid(), file_.get(), status.st_ino};
  holes_ = {{0, sysconf(_SC_PHYS_PAGES) * kPage}};
}

std::optional<Heap::Range> Heap::TakeRange(size_t bytes) {
  for (const auto& hole : holes_) {
    const auto [start, end] = hole;
    const size_t offset = AlignUp(start, AlignmentFor(bytes));
    if (offset + bytes > end) continue;
    holes_.erase(start);
    if (start != offset) holes_[start] = offset;
    if (offset + bytes != end) holes_[offset + bytes] = end;
    return Range{offset, bytes};
  }
  return std::nullopt;
}

void Heap::ReturnRange(Range range) {
  Fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, range.offset, range.bytes);
  size_t end = range.offset + range.bytes;
  if (const auto after = holes_.extract(end)) end = after.mapped();
  const auto next = holes_.lower_bound(range.offset);
  const bool follows_hole = next != holes_.begin() && std::prev(next)->second == range.offset;
  holes_[follows_hole ? std::prev(next)->first : range.offset] = end;
}

std::byte* Heap::MapShared(size_t bytes) {
  if (blocks_.size() == kMaxSharedBlocks) return nullptr;
  const std::optional<Range> range = TakeRange(bytes);
  if (!range) return nullptr;
  const size_t offset = range->offset;
  const size_t needed = std::bit_ceil(std::max(offset + bytes, kMinFileBytes));
  if (needed > name_.bytes && ftruncate(file_.get(), static_cast<off_t>(needed)) == 0) {
    name_.bytes = needed;
  }
  std::byte* block = needed <= name_.bytes
                         ? MapAligned(bytes, kReadWrite, MAP_SHARED, file_.get(), offset)
                         : nullptr;
  if (const size_t huge_bytes = bytes / kHugePage * kHugePage;
      block != nullptr && huge_bytes != 0) {
    // Most systems give shared memory no huge pages when it is touched. From Linux 6.1 they do
    // when asked to collapse a range that has at least one page.
    for (size_t at = 0; at < huge_bytes; at += kHugePage) Fallocate(file_, 0, offset + at, kPage);
    madvise(block, huge_bytes, kCollapse);
  }
  // So that a shortage shows here, and not as a bus error later.
  if (block != nullptr && Fallocate(file_, 0, offset, bytes)) {
    blocks_[block] = *range;
    return block;
  }
  if (block != nullptr) munmap(block, bytes);
  ReturnRange(*range);
  return nullptr;
}

std::byte* Heap::Map(size_t bytes) {
  bytes = AlignUp(bytes, kPage);
  const std::lock_guard lock(mutex_);
  if (std::byte* shared = MapShared(bytes)) return shared;
  std::byte* block = MapAligned(bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block != nullptr && bytes >= kHugePage) madvise(block, bytes, MADV_HUGEPAGE);
  return block;
}

void Heap::Unmap(std::byte* block, size_t bytes) {
  const std::lock_guard lock(mutex_);
  munmap(block, bytes);
  if (const auto shared = blocks_.extract(block)) ReturnRange(shared.mapped());
}

HeapName Heap::Locate(std::span<std::byte* const> addresses, uint64_t* offsets) const {
  const std::lock_guard lock(mutex_);
  uintptr_t start = 0;
  Range range{};  // of the block that the last address was in or after
  for (std::byte* address : addresses) {
    const auto distance = [&] { return reinterpret_cast<uintptr_t>(address) - start; };
    if (distance() >= range.bytes) {
      if (auto next = blocks_.upper_bound(address); next != blocks_.begin()) {
        start = reinterpret_cast<uintptr_t>((--next)->first);
        range = next->second;
      }
    }
    *offsets++ = distance() < range.bytes ? range.offset + distance() : kElsewhere;
  }
  return name_;
}

bool HeapView::Open(const HeapName& name) {
  Close();
  // A view would take addresses that the program has counted on for its own tensors.
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) {
    return false;
  }
  // In another container the path names some other file, which even opening might disturb.
  const std::string path = Cat("/proc/", name.process, "/fd/", name.fd);
  const auto is_heap = [&](const struct stat& status) {
    return S_ISREG(status.st_mode) && status.st_nlink == 0 && status.st_ino == name.inode;
  };
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !is_heap(status)) return false;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file || fstat(file.get(), &status) != 0 || !is_heap(status)) return false;

  std::byte* data = MapAligned(name.bytes, PROT_READ, MAP_SHARED, file.get(), 0);
  if (data == nullptr) return false;
  mapping_ = {data, name.bytes};
  // A core dump would fill the file's holes.
  madvise(data, name.bytes, MADV_DONTDUMP);
  madvise(data, name.bytes, MADV_DONTFORK);
  return true;
}

void HeapView::Close() {
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
  mapping_ = {};
}

}  // namespace xla_coll::comm
