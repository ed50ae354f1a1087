#include "xla/overlap/in_flight.h"

#include <algorithm>
#include <system_error>
#include <thread>
#include <utility>

#include "comm/process/short_slices.h"
#include "comm/process/unread_failures.h"
#include "core/error.h"

namespace xla_coll::overlap {
namespace {

constexpr size_t kMaxCalls = 64;

}  // namespace

InFlight& InFlight::Get() {
  static auto* calls = new InFlight;  // never freed: XLA's threads may outlive static objects
  return *calls;
}

int64_t InFlight::Start(std::shared_ptr<comm::Communicator> group,
                        std::shared_ptr<const comm::Plan> plan, std::vector<std::byte*> buffers) {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return calls_.size() < kMaxCalls; });
  if (failure_) throw CommError(*failure_);
  const int64_t ticket = ++tickets_;
  if (OldestOf(*group) == calls_.end()) {
    Wake(ready_.size() + 1);
    ready_.push_back(ticket);
  }
  calls_[ticket] = {std::move(group), std::move(plan), std::move(buffers)};
  idle_ = false;
  return ticket;
}

void InFlight::Wake(size_t threads) {
  for (; free_threads_ < threads; ++free_threads_) std::thread(&InFlight::Work, this).detach();
  for (size_t woken = 0; woken < threads; ++woken) has_ready_.notify_one();
}

std::map<int64_t, InFlight::Call>::iterator InFlight::OldestOf(const comm::Communicator& group) {
  return std::ranges::find(calls_, &group,
                           [](const auto& each) { return each.second.group.get(); });
}

void InFlight::Work() {
  const comm::ShortSlices for_this_thread;
  std::unique_lock lock(mutex_);
  for (;; ++free_threads_) {
    has_ready_.wait(lock, [&] { return !ready_.empty(); });
    --free_threads_;
    const int64_t ticket = ready_.front();
    ready_.pop_front();
    const Call& call = calls_.at(ticket);
    lock.unlock();
    Failure failure;
    try {
      call.group->Run(comm::ChannelId::kGraph, call.plan, call.buffers);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    lock.lock();
    End(ticket, failure);
    if (!deferred_.empty() && (!failure_ || calls_.empty())) CallBack(lock);
  }
}

void InFlight::End(int64_t ticket, const Failure& failure) {
  Call ended = std::move(calls_.extract(ticket).mapped());
  if (const auto next = OldestOf(*ended.group); next != calls_.end()) ready_.push_back(next->first);
  if (failure) SetFailure(*failure);
  if (ended.callback) deferred_.push_back(std::move(ended.callback));
  idle_ = calls_.empty() && !failure_;
  ended_.notify_all();
}

// In a callback XLA goes on with its graph, so other threads must take the calls that are ready.
void InFlight::CallBack(std::unique_lock<std::mutex>& lock) {
  try {
    Wake(ready_.size());
  } catch (const std::system_error&) {
    return;  // this thread then takes one, and tries again when that has ended
  }
  std::vector<Callback> callbacks = std::exchange(deferred_, {});
  const Failure outcome = failure_;
  lock.unlock();
  for (const Callback& callback : callbacks) callback(outcome);
  callbacks.clear();
  lock.lock();
}

void InFlight::SetFailure(const std::string& cause) {
  if (failure_) {
    // The program will hear only of the first, which stands for the others.
    if (cause != *failure_) comm::NoteFailureRead(cause);
    return;
  }
  failure_ = cause;
  idle_ = false;
  for (const auto& [ticket, call] : calls_) {
    const comm::GroupInfo& info = call.group->group();
    call.group->Abort(Cat(info.Mention({info.rank}), " gave up a call of group '", info.name,
                          "', because another call of its graph failed: ", cause));
  }
}

void InFlight::OnEnd(int64_t ticket, Callback callback) {
  std::unique_lock lock(mutex_);
  if (const auto call = calls_.find(ticket); call != calls_.end()) {
    call->second.callback = std::move(callback);
  } else if (failure_ && !calls_.empty()) {
    deferred_.push_back(std::move(callback));
  } else {
    const Failure outcome = failure_;
    lock.unlock();
    callback(outcome);
  }
}

InFlight::Failure InFlight::Await(int64_t ticket) {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return failure_ ? calls_.empty() : !calls_.contains(ticket); });
  return failure_;
}

std::string InFlight::Fail(const std::string& cause) {
  std::unique_lock lock(mutex_);
  SetFailure(cause);
  ended_.wait(lock, [&] { return calls_.empty(); });
  return failure_.value_or(cause);
}

void InFlight::Reset() {
  if (idle_) return;
  const std::lock_guard lock(mutex_);
  failure_.reset();
  idle_ = calls_.empty();
}

}  // namespace xla_coll::overlap
