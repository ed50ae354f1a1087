#include "comm/progress/callback_threads.h"

#include <thread>

#include "comm/tuning.h"

namespace xla_coll::comm {

bool CallbackThreads::Post(Callback callback) {
  const std::lock_guard lock(mutex_);
  if (callbacks_.empty()) last_taken_ = Clock::now();
  callbacks_.push_back(std::move(callback));
  posted_.notify_one();
  return callbacks_.size() <= idle_ || (threads_ < tuning::kCallbackThreads && AddThread());
}

bool CallbackThreads::Unblock() {
  const std::lock_guard lock(mutex_);
  if (callbacks_.size() <= idle_) return false;
  if (Clock::now() - last_taken_ >= tuning::kWatchInterval) AddThread();
  return true;
}

bool CallbackThreads::AddThread() try {
  std::thread([this] { Work(); }).detach();
  ++threads_;
  ++idle_;
  last_taken_ = Clock::now();
  return true;
} catch (const std::system_error&) {
  return false;  // Unblock tries again
}

void CallbackThreads::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [&] { return !callbacks_.empty(); });
    Callback callback = std::move(callbacks_.front());
    callbacks_.pop_front();
    --idle_;
    last_taken_ = Clock::now();
    lock.unlock();
    std::exchange(callback, nullptr)();
    lock.lock();
    ++idle_;
  }
}

}  // namespace xla_coll::comm
