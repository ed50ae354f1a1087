#include "comm/algorithms/channel.h"

#include <algorithm>
#include <utility>

#include "comm/algorithms/disagreement.h"
#include "core/limits.h"

namespace xla_coll::comm {
namespace {

static_assert(tuning::kCachedRoundBytes / kMaxRanks >= tuning::kCacheLine, "a lane would be empty");

bool IsTooLargeToCache(const Pass& pass) {
  return TotalBytes(pass.receives) >= tuning::kStreamingBytes;
}

void Rewind(std::vector<Cursor>& cursors, const std::vector<Stream>& streams, Buffers buffers) {
  cursors.clear();
  for (const Stream& stream : streams) cursors.emplace_back(stream, buffers);
}

// A copy or a reduction of a short run ends before the processor has begun to read ahead.
void PrefetchIfScattered(const Cursor& result, const std::byte* lane, size_t bytes) {
  if (bytes == 0 || result.run() > tuning::kPrefetchedRunBytes) return;
  for (size_t offset = 0; offset < bytes; offset += tuning::kCacheLine) {
    __builtin_prefetch(lane + offset, 0, 2);
  }
}

// __builtin_prefetch would prefetch for reading, unless all code were built for this instruction.
void PrefetchForWriting(const std::byte* address) { asm("prefetchw %0" : : "m"(*address)); }

}  // namespace

Channel::Channel(const GroupInfo& group, const Segment& segment, Monitor& monitor, ChannelId id)
    : group_(group),
      segment_(segment),
      monitor_(monitor),
      id_(id),
      ranks_(static_cast<int>(segment.ranks())),
      rank_(static_cast<int>(segment.IndexOf(group.rank))),
      slots_(ranks_) {
  // Only XLA's buffers come from the heap.
  if (id == ChannelId::kGraph && ranks_ > 1) borrower_.emplace(ranks_, rank_);
  if (group.SpansHosts()) UseLargeRounds();
}

Task<> Channel::Run(const Plan& plan, Buffers buffers, const Activity& activity) {
  const Pass& first = plan.passes[0];
  if (plan.passes.size() > 1 || first.loan || plan.call.kind == Kind::kAllToAllRagged) {
    return RunPasses(plan, buffers, activity);
  }
  return RunRounds(first, buffers, activity, IsTooLargeToCache(first), &plan);
}

Task<> Channel::RunPasses(const Plan& plan, Buffers buffers, const Activity& activity) {
  const Plan* unchecked = &plan;
  for (const Pass& pass : plan.passes) {
    if (pass.loan && borrower_) {
      const bool was_lent =
          co_await TryLoan(pass, *pass.loan, buffers, activity, std::exchange(unchecked, nullptr));
      if (was_lent) continue;
    }
    co_await RunRounds(pass, buffers, activity, IsTooLargeToCache(pass),
                       std::exchange(unchecked, nullptr));
  }
  if (plan.call.kind == Kind::kAllToAllRagged) {
    const Pass rows = PrepareRaggedRows(plan.call, buffers);
    co_await RunRounds(rows, buffers, activity, IsTooLargeToCache(rows), nullptr);
  }
}

Task<> Channel::RunPass(const Pass& pass, Buffers buffers, const Activity& activity,
                        bool streaming) {
  if (ranks_ > 1 || pass.reduces)
    co_return co_await RunRounds(pass, buffers, activity, streaming, nullptr);
  // A rank that is alone on its host needs no slot.
  Cursor result(pass.receives[0], buffers);
  Cursor(pass.sends[0], buffers).Walk(result.left(), [&](std::byte* from, size_t size) {
    result.Write(from, size, streaming);
  });
  if (streaming) StreamingFence();
}

void Channel::BeginRound() {
  if (round_ == 0) segment_.ReserveSlots(id_);
  segment_.FindSlots(id_, ++round_, slots_);
}

Task<> Channel::RunRounds(const Pass& pass, Buffers buffers, const Activity& activity,
                          bool streaming, const Plan* plan) {
  const Lanes lanes(pass, ranks_, round_bytes_);
  Rewind(sends_, pass.sends, buffers);
  Rewind(receives_, pass.receives, buffers);
  const Stream* own = pass.SendTo(rank_);
  own_ = own != nullptr ? Cursor(*own, buffers) : Cursor();

  const size_t longest = std::ranges::max_element(pass.sends, {}, &Stream::bytes)->bytes();
  uint64_t rounds = longest <= lanes.chunk() ? 1 : (longest - 1) / lanes.chunk() + 1;
  for (uint64_t done = 0; done < rounds; ++done) {
    BeginRound();
    FillSlot(pass, lanes);
    header(rank_).rounds = rounds;
    AllPosted posted = Post(activity, plan);
    co_await posted;
    if (plan != nullptr && !AllAgree()) co_await FailWithMismatch(*plan, activity);
    plan = nullptr;
    for (int rank = 0; done == 0 && rank < ranks_; ++rank) {
      rounds = std::max(rounds, header(rank).rounds);
    }
    if (pass.reduces) {
      ReduceIn(pass, lanes, streaming);
    } else {
      CopyIn(lanes, streaming);
    }
  }
  if (streaming) StreamingFence();
}

Task<bool> Channel::TryLoan(const Pass& pass, const Loan& loan, Buffers buffers,
                            const Activity& activity, const Plan* plan) {
  if (!borrower_) co_return false;
  Borrower& borrower = *borrower_;
  BeginRound();
  borrower.Offer(loan, buffers, slots_[rank_]);
  AllPosted offered = Post(activity, plan);
  co_await offered;
  if (plan != nullptr && !AllAgree()) co_await FailWithMismatch(*plan, activity);
  if (!Borrower::AllOffer(slots_)) co_return false;
  const bool can_read = borrower.HoldHeaps(slots_);
  if (can_read) ReadLoan(pass, loan, buffers, borrower);
  borrower.Release();
  // A lender that has stopped waiting may have reused its buffers while they were read.
  monitor_.RequireAllPresent(activity);

  BeginRound();
  header(rank_).balance = can_read ? 0 : 1;
  AllPosted read = Post(activity);
  co_await read;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (header(rank).balance != 0) borrower_.reset();
  }
  co_return borrower_.has_value();
}

void Channel::ReadLoan(const Pass& pass, const Loan& loan, Buffers buffers, Borrower& borrower) {
  const bool streaming = IsTooLargeToCache(pass);
  Rewind(receives_, pass.receives, buffers);
  const Stream* own = pass.SendTo(rank_);
  own_ = own != nullptr ? Cursor(*own, buffers) : Cursor();
  sends_.resize(ranks_);
  for (int writer = 0; writer < ranks_; ++writer) {
    sends_[writer] = writer == rank_ ? own_ : borrower.Read(loan, slots_, writer);
  }

  if (pass.reduces) {
    sources_.assign(ranks_, {nullptr, false});
    while (own_.left() != 0) {
      for (int writer = 0; writer < ranks_; ++writer) sources_[writer].data = sends_[writer].data();
      const size_t bytes = ReduceRun(pass, own_.left(), streaming);
      for (Cursor& source : sends_) source.Advance(bytes);
    }
  } else {
    for (int step = 0; step < ranks_; ++step) {
      const int writer = (rank_ + step) % ranks_;
      Cursor& result = receives_[writer];
      sends_[writer].Walk(result.left(), [&](std::byte* from, size_t size) {
        result.Write(from, size, streaming);
      });
    }
  }
  if (streaming) StreamingFence();
}

void Channel::FillSlot(const Pass& pass, const Lanes& lanes) {
  const auto fill = [&](Cursor& cursor, int reader) {
    const size_t bytes = std::min(lanes.chunk(), cursor.left());
    cursor.Read(slots_[rank_] + lanes.Offset(rank_, reader, bytes), bytes);
  };
  for (int reader = 0; reader < ranks_; ++reader) {
    if (reader == rank_) continue;
    if (pass.fanout == Fanout::kEach) {
      fill(sends_[reader], reader);
    } else if (pass.SendTo(reader) != nullptr) {
      return fill(sends_[0], reader);
    }
  }
}

bool Channel::AllPosted::IsOver() {
  while (next_ < channel_.ranks_ && channel_.HasPosted(next_)) ++next_;
  if (next_ != channel_.ranks_) return false;
  // All have read the last round, so the next header can be taken from their caches meanwhile.
  PrefetchForWriting(channel_.segment_.slot(channel_.id_, channel_.rank_, channel_.round_ + 1));
  return true;
}

Channel::AllPosted Channel::Post(const Activity& activity, const Plan* plan) {
  SlotHeader& mine = header(rank_);
  if (plan != nullptr) {
    mine.signature = plan->summary.signature + activity.sequence;
    mine.balance = plan->balance;
  }
  mine.round = round_;
  // Only the last to post wakes the others.
  if (segment_.control().round_complete[Index(id_)].HasWaiters() && HavePosted()) {
    segment_.NotifyRound(id_);
  }
  return {*this, activity};
}

Task<> Channel::FailWithMismatch(const Plan& plan, const Activity& activity) {
  return comm::FailWithMismatch(group_, monitor_, plan, activity,
                                [this, &activity](const Pass& gather, Buffers texts) {
                                  return RunRounds(gather, texts, activity, false, nullptr);
                                });
}

bool Channel::HavePosted() const {
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!HasPosted(rank)) return false;
  }
  return true;
}

bool Channel::AllAgree() const {
  uint64_t balance = 0;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (header(rank).signature != header(rank_).signature) return false;
    balance += header(rank).balance;
  }
  return balance == 0;
}

void Channel::CopyIn(const Lanes& lanes, bool streaming) {
  for (int step = 0; step < ranks_; ++step) {
    // Its own part first, while that is still in the cache from filling the slot.
    const int writer = (rank_ + step) % ranks_;
    Cursor& result = receives_[writer];
    const size_t bytes = std::min(lanes.chunk(), result.left());
    if (writer == rank_) {
      own_.Walk(bytes, [&](std::byte* from, size_t size) { result.Write(from, size, streaming); });
    } else {
      const std::byte* lane = Lane(lanes, writer, bytes);
      PrefetchIfScattered(result, lane, bytes);
      result.Write(lane, bytes, streaming);
    }
  }
}

void Channel::ReduceIn(const Pass& pass, const Lanes& lanes, bool streaming) {
  Cursor& result = receives_[0];
  size_t left = std::min(lanes.chunk(), own_.left());
  sources_.assign(ranks_, {nullptr, false});
  for (int writer = 0; writer < ranks_; ++writer) {
    if (writer == rank_) continue;
    sources_[writer].data = Lane(lanes, writer, left);
    PrefetchIfScattered(result, sources_[writer].data, left);
  }

  while (left != 0) {
    const size_t bytes = ReduceRun(pass, left, streaming);
    for (Operand& source : sources_) source.data += bytes;
    left -= bytes;
  }
}

size_t Channel::ReduceRun(const Pass& pass, size_t limit, bool streaming) {
  Cursor& result = receives_[0];
  const int divisor = pass.reduction == Reduction::kAvg && !pass.is_partial ? ranks_ : 1;
  alignas(tuning::kCacheLine) std::array<std::byte, tuning::kStreamingStageBytes> stage;
  // In place, the result's cache lines were just read, so there is nothing to bypass.
  const bool staged = streaming && !pass.is_partial && own_.data() != result.data();
  const size_t bytes = std::min({limit, own_.run(), result.run(), staged ? stage.size() : limit});
  const DType dtype = own_.dtype();
  sources_[rank_].data = own_.data();
  BestKernels().reduce({dtype, pass.reduction, divisor, bytes / Info(dtype).size, sources_.data(),
                        sources_.size(),
                        Operand{staged ? stage.data() : result.data(), pass.is_partial}});
  if (staged) Copy(result.data(), stage.data(), bytes, true);
  own_.Advance(bytes);
  result.Advance(pass.is_partial ? PartialBytes(dtype, bytes) : bytes);
  return bytes;
}

}  // namespace xla_coll::comm
