// Runs passes among the ranks of one host, as rounds in lock step. In a round, every rank copies
// the next chunk of what it sends into its own slot and posts it, waits until all have, and reads
// what it needs from theirs. The first round carries each rank's signature and the call's number,
// so a mismatch shows before anything is written.
//
// A large pass of a graph takes two rounds if it can: in the first, ranks offer their inputs where
// they lie (see Borrower), and in the second they say that they have read them.
#pragma once

#include <vector>

#include "comm/algorithms/borrower.h"
#include "comm/algorithms/lanes.h"
#include "comm/algorithms/plan.h"
#include "comm/monitor.h"
#include "comm/progress/task.h"

namespace xla_coll::comm {

// For one thread at a time. It numbers ranks by their index on this host.
class Channel {
 public:
  Channel(const GroupInfo& group, const Segment& segment, Monitor& monitor, ChannelId id);

  // Makes rounds as large as a slot. All ranks of a host must call it between the same two calls.
  void UseLargeRounds() { round_bytes_ = tuning::SlotBytes(ranks_); }

  // For a group on one host. Results may lie exactly where this rank's own part of the inputs does,
  // and otherwise overlap nothing. Throws CommError.
  Task<> Run(const Plan& plan, Buffers buffers, const Activity& activity);

  // For the stages of a collective that spans hosts.
  Task<> RunPass(const Pass& pass, Buffers buffers, const Activity& activity, bool streaming);

 private:
  // Is over once all ranks have posted this round.
  class AllPosted final : public Wait {
   public:
    AllPosted(const Channel& channel, const Activity& activity)
        : Wait(Signal::kRound, activity, {.round = channel.round_}), channel_(channel) {}
    bool IsOver() override;

   private:
    const Channel& channel_;
    int next_ = 0;
  };

  Task<> RunPasses(const Plan& plan, Buffers buffers, const Activity& activity);
  // With a plan, checks it against those of the other ranks.
  Task<> RunRounds(const Pass& pass, Buffers buffers, const Activity& activity, bool streaming,
                   const Plan* plan);
  // Returns false on all ranks, unless all could lend their inputs and read the others'. The inputs
  // are then unchanged, so the pass can still run in rounds.
  Task<bool> TryLoan(const Pass& pass, const Loan& loan, Buffers buffers, const Activity& activity,
                     const Plan* plan);
  void ReadLoan(const Pass& pass, const Loan& loan, Buffers buffers, Borrower& borrower);
  void FillSlot(const Pass& pass, const Lanes& lanes);
  AllPosted Post(const Activity& activity, const Plan* plan = nullptr);
  Task<> FailWithMismatch(const Plan& plan, const Activity& activity);
  void BeginRound();
  SlotHeader& header(size_t rank) const { return *reinterpret_cast<SlotHeader*>(slots_[rank]); }
  bool HasPosted(int rank) const { return header(rank).round.load() >= round_; }
  bool HavePosted() const;
  bool AllAgree() const;
  void CopyIn(const Lanes& lanes, bool streaming);
  void ReduceIn(const Pass& pass, const Lanes& lanes, bool streaming);
  // Combines the next run of `own_` with `sources_`, and returns its size, which is at most
  // `limit`.
  size_t ReduceRun(const Pass& pass, size_t limit, bool streaming);

  std::byte* Lane(const Lanes& lanes, int writer, size_t bytes) const {
    return slots_[writer] + lanes.Offset(writer, rank_, bytes);
  }

  const GroupInfo& group_;
  const Segment& segment_;
  Monitor& monitor_;
  ChannelId id_;
  int ranks_;
  int rank_;
  size_t round_bytes_ = tuning::kCachedRoundBytes;
  uint64_t round_ = 0;
  std::vector<std::byte*> slots_;     // of this round
  std::optional<Borrower> borrower_;  // until some rank turns out unable to map a heap

  // The state of a pass, kept here so that a call allocates nothing.
  std::vector<Cursor> sends_;  // or, in a loan, what each writer sends here
  std::vector<Cursor> receives_;
  Cursor own_;  // what this rank sends to itself, which skips the slot
  std::vector<Operand> sources_;
};

}  // namespace xla_coll::comm
