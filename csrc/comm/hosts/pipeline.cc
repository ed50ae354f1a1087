#include "comm/hosts/pipeline.h"

#include "comm/hosts/completion.h"

namespace xla_coll::comm {

// A rank waits only for transfers of a segment that it has started, and it starts that segment
// after waiting for earlier ones alone. So ranks cannot wait for each other in a circle.
Task<> Pipeline::Run(size_t segments, size_t depth, const Activity& activity, const Stage& start,
                     const Stage& finish) {
  struct Withdrawal {
    std::deque<Batch>& batches;
    ~Withdrawal() { batches.clear(); }
  };
  const Withdrawal withdrawal{batches_};
  for (size_t started = 0, finished = 0; finished < segments;) {
    batches_.emplace_back();
    if (started < segments) co_await start(started++);
    if (started < segments && started - finished < depth) continue;
    co_await AwaitReceives(activity);
    co_await finish(finished++);
    co_await Retire(activity);
  }
  while (!batches_.empty()) co_await Retire(activity);
}

Task<> Pipeline::AwaitReceives(const Activity& activity) {
  Batch& batch = batches_.front();
  for (const Transfer& receive : batch.receives) {
    Completion arrived(receive, activity);
    co_await arrived;
  }
  for (auto& [to, bytes] : batch.detours) to.Write(bytes.data(), bytes.size());
}

Task<> Pipeline::Retire(const Activity& activity) {
  Batch& batch = batches_.front();
  for (const Transfer& send : batch.sends) {
    Completion sent(send, activity);
    co_await sent;
  }
  for (Buffer& buffer : batch.scratch) session_.network().pool().Return(std::move(buffer));
  batches_.pop_front();
}

std::span<std::byte> Pipeline::Scratch(size_t bytes) {
  return batches_.back().scratch.emplace_back(session_.network().pool().Take(bytes)).First(bytes);
}

void Pipeline::Send(GroupRank peer, std::span<std::byte> message) {
  if (message.empty()) return;
  batches_.back().sends.push_back(session_.Send(peer, channel_, Lane::kBulk, message));
}

void Pipeline::Receive(GroupRank peer, std::span<std::byte> buffer) {
  if (buffer.empty()) return;
  batches_.back().receives.push_back(session_.Receive(peer, channel_, Lane::kBulk, buffer));
}

std::span<std::byte> Pipeline::Contiguous(Cursor& from, size_t bytes) {
  if (from.run() < bytes) {
    const std::span packed = Scratch(bytes);
    from.Read(packed.data(), bytes);
    return packed;
  }
  const std::span run(from.data(), bytes);
  from.Advance(bytes);
  return run;
}

void Pipeline::Send(GroupRank peer, Cursor& from, size_t bytes) {
  if (bytes != 0) Send(peer, Contiguous(from, bytes));
}

void Pipeline::Receive(GroupRank peer, Cursor& to, size_t bytes) {
  if (bytes == 0) return;
  if (to.run() >= bytes) {
    Receive(peer, {to.data(), bytes});
  } else {
    Receive(peer, batches_.back().detours.emplace_back(Detour{to, Scratch(bytes)}).bytes);
  }
  to.Skip(bytes);
}

}  // namespace xla_coll::comm
