#include "xla/overlap/in_flight.h"

#include <utility>

#include "comm/process/unread_failures.h"
#include "core/error.h"

namespace xla_coll::overlap {

class InFlight::Call final : public comm::Request {
 public:
  Call(std::shared_ptr<comm::Communicator> group, std::shared_ptr<const comm::Plan> plan,
       std::vector<std::byte*> buffers)
      : Request(std::move(plan), {}), group_(std::move(group)), addresses_(std::move(buffers)) {
    set_buffers(addresses_);
  }

  comm::Communicator& group() const { return *group_; }
  comm::Queue& queue() const { return group_->queue(comm::ChannelId::kGraph); }

 private:
  void OnFailure(const std::string& cause) override { Get().SetFailure(cause); }

  std::shared_ptr<comm::Communicator> group_;
  std::vector<std::byte*> addresses_;
};

InFlight& InFlight::Get() {
  static auto* calls = new InFlight;  // never freed: XLA's threads may outlive static objects
  return *calls;
}

int64_t InFlight::Start(std::shared_ptr<comm::Communicator> group,
                        std::shared_ptr<const comm::Plan> plan, std::vector<std::byte*> buffers) {
  const auto call = std::make_shared<Call>(std::move(group), std::move(plan), std::move(buffers));
  std::unique_lock lock(mutex_);
  if (failure_) throw CommError(*failure_);
  const int64_t ticket = ++tickets_;
  calls_[ticket] = call;
  idle_ = false;
  lock.unlock();
  try {
    call->queue().Submit(call);
  } catch (const std::exception&) {
    lock.lock();
    calls_.erase(ticket);
    throw;
  }
  return ticket;
}

std::shared_ptr<InFlight::Call> InFlight::Find(int64_t ticket) {
  const std::lock_guard lock(mutex_);
  const auto found = calls_.find(ticket);
  return found != calls_.end() ? found->second : nullptr;
}

std::string InFlight::SetFailure(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    // The program will hear only of the first, which stands for the others.
    if (cause != *failure_) comm::NoteFailureRead(cause);
    return *failure_;
  }
  failure_ = cause;
  idle_ = false;
  for (const auto& [ticket, call] : calls_) {
    if (call->has_ended()) continue;
    const comm::GroupInfo& info = call->group().group();
    call->group().Abort(Cat(info.Mention({info.rank}), " gave up a call of group '", info.name,
                            "', because another call of its graph failed: ", cause));
  }
  return cause;
}

void InFlight::OnEnd(int64_t ticket, const Callback& callback) {
  const std::shared_ptr<Call> call = Find(ticket);
  if (!call || call->queue().Test(call)) return callback(Await(ticket));
  call->queue().Then(call, [this, ticket, callback] { callback(Await(ticket)); });
}

InFlight::Failure InFlight::Await(int64_t ticket) {
  const std::shared_ptr<Call> call = Find(ticket);
  if (call) call->queue().Wait(*call);
  std::unique_lock lock(mutex_);
  calls_.erase(ticket);
  const Failure failure = failure_;
  idle_ = calls_.empty() && !failure;
  lock.unlock();
  return failure ? Failure(Fail(*failure)) : std::nullopt;
}

std::string InFlight::Fail(const std::string& cause) {
  std::string first = SetFailure(cause);
  std::unique_lock lock(mutex_);
  const auto calls = calls_;
  lock.unlock();
  for (const auto& [ticket, call] : calls) call->queue().Wait(*call);
  return first;
}

void InFlight::Reset() {
  if (idle_) return;
  const std::lock_guard lock(mutex_);
  failure_.reset();
  std::erase_if(calls_, [](const auto& each) { return each.second->has_ended(); });
  idle_ = calls_.empty();
}

}  // namespace xla_coll::overlap
