#include "comm/progress/task.h"

#include <array>
#include <new>

namespace xla_coll::comm {
namespace {

constexpr size_t kGranule = 128;
constexpr size_t kSizes = 16;
constexpr size_t kKeptOfASize = 8;

struct FramePool {
  struct Stack {
    std::array<void*, kKeptOfASize> frames;
    size_t count;
  };

  ~FramePool() {
    for (Stack& stack : stacks) {
      while (stack.count != 0) ::operator delete(stack.frames[--stack.count]);
    }
  }

  std::array<Stack, kSizes> stacks{};
};

thread_local FramePool frame_pool;

}  // namespace

void* TakeFrame(size_t bytes) {
  const size_t size = bytes / kGranule;
  if (size < kSizes) {
    FramePool::Stack& stack = frame_pool.stacks[size];
    if (stack.count != 0) return stack.frames[--stack.count];
  }
  return ::operator new((size + 1) * kGranule);
}

void ReturnFrame(void* frame, size_t bytes) noexcept {
  if (const size_t size = bytes / kGranule; size < kSizes) {
    FramePool::Stack& stack = frame_pool.stacks[size];
    if (stack.count != kKeptOfASize) {
      stack.frames[stack.count++] = frame;
      return;
    }
  }
  ::operator delete(frame);
}

}  // namespace xla_coll::comm
