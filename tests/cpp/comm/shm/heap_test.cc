#include "comm/shm/heap.h"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "support/heap_blocks.h"

namespace xla_coll::test {
namespace {

using comm::Heap;
using comm::HeapName;
using comm::HeapView;

struct Located {
  explicit Located(std::byte* address) : name(Heap::Get().Locate({&address, 1}, &offset)) {}
  uint64_t offset;
  HeapName name;
};

TEST(Heaps, ShowTheirBlocksInAView) {
  HeapBlocks heap;
  for (const size_t bytes : {size_t{100}, Heap::kHugePage + 100}) {
    Bytes data = Random(bytes).Noise(bytes);
    const Located last(heap.Add(data) + bytes - 1);
    HeapView view;
    ASSERT_TRUE(view.Open(last.name));
    EXPECT_EQ(std::memcmp(view.data() + last.offset + 1 - bytes, data.data(), bytes), 0);
    EXPECT_EQ(Located(data.data()).offset, Heap::kElsewhere);
  }
}

TEST(Heaps, AreNotMistakenForAnotherFile) {
  HeapBlocks heap;
  HeapName name = Located(heap.Add(Bytes(1))).name;
  ++name.inode;
  EXPECT_FALSE(HeapView().Open(name));
}

TEST(Heaps, NeverGiveARangeTwiceAndTakeAllOfThemBack) {
  Heap::Get().Share();
  const auto measure = [] {
    HeapBlocks heap;
    const Located block(heap.Add(Bytes(3 * Heap::kHugePage)));
    struct stat status{};
    fstat(block.name.fd, &status);
    return std::pair(block.offset, status.st_blocks);
  };
  const auto before = measure();
  Random random(1);
  std::vector<std::pair<std::span<std::byte>, std::byte>> live;
  const auto release = [&](size_t index) {
    const auto [block, mark] = live[index];
    for (size_t at = 0; at < block.size(); at += Heap::kPage) ASSERT_EQ(block[at], mark);
    Heap::Get().Unmap(block.data(), block.size());
    live.erase(live.begin() + index);
  };
  for (int step = 0; step < 200; ++step) {
    const size_t bytes = 1 + random.Below(step % 16 == 0 ? 5 << 20 : 50'000);
    const std::span block(Heap::Get().Map(bytes), bytes);
    for (size_t at = 0; at < bytes; at += Heap::kPage) block[at] = static_cast<std::byte>(step);
    live.emplace_back(block, static_cast<std::byte>(step));
    if (step >= 20) release(random.Below(live.size()));
  }
  while (!live.empty()) release(0);
  EXPECT_EQ(measure(), before);
}

TEST(Heaps, TakeABoundedNumberOfMappings) {
  HeapBlocks heap;
  int shared = 0;
  for (int i = 0; i < 17'000; ++i) shared += Located(heap.Add(Bytes(1))).offset != Heap::kElsewhere;
  EXPECT_GT(shared, 16'000);
  EXPECT_LE(shared, 16'384);
}

TEST(Heaps, AreSafeFromAForkedChild) {
  HeapBlocks heap;
  std::byte* block = heap.Add(Bytes(100, std::byte{1}));
  const pid_t child = fork();
  if (child == 0) {
    const bool is_right = block[0] == std::byte{1} && Located(block).name.bytes == 0;
    block[0] = std::byte{2};
    Heap::Get().Unmap(block, 100);
    *Heap::Get().Map(100) = std::byte{3};
    _exit(is_right ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(block[0], std::byte{1});
}

}  // namespace
}  // namespace xla_coll::test
