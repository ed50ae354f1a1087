#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

namespace xla_coll::comm {

// The one T of this process, which `make` allocates on first use. Threads that race may each make
// one, of which all but one are destroyed unused.
//
// It is never freed, since threads may outlive static objects. A forked child leaves its parent's
// alone, with its threads and its locks, and makes another.
template <typename T, typename Make>
T& PerProcess(const Make& make) {
  static std::atomic<T*> instance;
  T* existing = instance.load(std::memory_order_acquire);
  if (existing != nullptr) return *existing;
  [[maybe_unused]] static const int watching_forks =
      pthread_atfork(nullptr, nullptr, [] { instance = nullptr; });
  std::unique_ptr<T> made(make());
  return instance.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

}  // namespace xla_coll::comm
