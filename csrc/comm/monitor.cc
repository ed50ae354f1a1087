#include "comm/monitor.h"

#include <sched.h>

#include <algorithm>
#include <random>

#include "comm/process/interrupt.h"

namespace xla_coll::comm {
namespace {

using Clock = std::chrono::steady_clock;

// Process ids repeat among containers, and a random number is inherited by a fork. Together they
// name a process.
uint64_t ThisProcess() {
  static const uint64_t random = std::random_device()();
  return random << 32 | static_cast<uint64_t>(getpid());
}

// Cuts between UTF-8 characters, since Python refuses a message that ends in half of one.
std::string_view Shorten(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return text;
  while (bytes != 0 && (text[bytes] & 0xC0) == 0x80) --bytes;
  return text.substr(0, bytes);
}

}  // namespace

Monitor::Monitor(const GroupInfo& group, const Segment& segment, std::shared_ptr<Network> network,
                 std::chrono::milliseconds timeout)
    : group_(group), segment_(segment), timeout_(timeout), network_(std::move(network)) {
  segment.memory().Lock(group.rank);
  RankState& state = segment.state(group.rank);
  state.process = ThisProcess();
  sched_getaffinity(0, sizeof(state.cores), &state.cores);
  state.presence = Presence::kPresent;
  segment.control().round_complete[0].NotifyAll();
  if (!network_) return;
  session_ = std::make_shared<Session>(
      group, *network_,
      Session::Callbacks{.on_failure = [this](const std::string& cause) { Record(cause); },
                         .on_letter = [&state] { state.wakeup.NotifyAll(); }});
  network_->Open(group.ports[group.rank], session_);
}

Monitor::~Monitor() {
  Leave();
  if (session_) session_->Detach();
}

void Monitor::Leave() {
  has_left_ = true;
  RankState& state = segment_.state(group_.rank);
  state.presence = Presence::kLeft;
  state.wakeup.NotifyAll();
  // Without the cause, a peer could learn that this rank left before it hears of the failure from
  // the rank that found it, and would report the wrong one.
  if (session_) session_->Close(failed() ? Failure() : "");
}

std::string Monitor::Failure() const {
  if (!failed()) return group_.DestroyedMessage();
  return segment_.state(segment_.control().failed_by.load() - 1).failure.data();
}

bool Monitor::Record(const std::string& cause) {
  const std::lock_guard lock(record_mutex_);
  if (failed()) return false;
  auto& text = segment_.state(group_.rank).failure;
  std::ranges::copy(Shorten(cause, text.size() - 1), text.begin());
  int32_t nobody = 0;
  if (!segment_.control().failed_by.compare_exchange_strong(nobody, group_.rank + 1)) return false;
  for (SharedCondition& wakeup : segment_.control().round_complete) wakeup.NotifyAll();
  for (const GroupRank rank : group_.RanksLedBy(group_.leader()))
    segment_.state(rank).wakeup.NotifyAll();
  return true;
}

void Monitor::Abort(const std::string& cause) {
  if (!has_left_) Record(cause);
  if (session_) session_->Close(failed() ? Failure() : "");
  aborted_here_ = true;
}

void Monitor::Abort(const Activity& activity, const std::string& cause) {
  Abort(Cat(Name(activity.channel), " call #", activity.sequence, " of group '", group_.name, "', ",
            *activity.summary, " on ", group_.Mention({group_.rank}), ", failed: ", cause));
}

void Monitor::Fail(const Activity& activity, const std::string& cause) {
  Abort(activity, cause);
  throw CommError(Failure());
}

bool Monitor::IsGone(GroupRank peer) const {
  if (!group_.IsLocal(peer)) return session_->HasLeft(peer);
  const RankState& state = segment_.state(peer);
  const Presence presence = state.presence.load();
  if (presence == Presence::kJoining) return false;
  if (presence == Presence::kLeft) return true;
  return state.process != ThisProcess() && !segment_.memory().IsLockedByOtherProcess(peer);
}

bool Monitor::LeftCleanly(GroupRank peer) const {
  return group_.IsLocal(peer) ? segment_.state(peer).presence.load() == Presence::kLeft
                              : session_->HasSaidFarewell(peer);
}

bool Monitor::HasStoppedReceiving(GroupRank peer) const {
  return LeftCleanly(peer) || IsGone(peer);
}

std::vector<GroupRank> Monitor::Missing(ChannelId channel, Awaited awaited) const {
  if (awaited.round == 0 && awaited.peer != kAnySource) return {awaited.peer};
  std::vector<GroupRank> missing;
  for (GroupRank peer = 0; peer < group_.size(); ++peer) {
    if (peer == group_.rank) continue;
    if (awaited.round == 0 ||
        (group_.IsLocal(peer) &&
         !segment_.HasPosted(channel, segment_.IndexOf(peer), awaited.round))) {
      missing.push_back(peer);
    }
  }
  return missing;
}

void Monitor::FailWithout(const Activity& activity, const std::vector<GroupRank>& gone) {
  std::vector<GroupRank> dead = gone;
  std::erase_if(dead, [&](GroupRank peer) { return LeftCleanly(peer); });
  if (!dead.empty()) Fail(activity, Cat(group_.Mention(dead), " died, or the connection broke"));
  Fail(activity, Cat(group_.Mention(gone), " exited, or destroyed the group, without taking part"));
}

void Monitor::RequireAllPresent(const Activity& activity) {
  ThrowIfFailed();
  for (GroupRank peer = 0; peer < group_.size(); ++peer) {
    if (LeftCleanly(peer)) FailWithout(activity, {peer});
  }
}

bool Monitor::WatchPeers(const Activity& activity, Awaited awaited,
                         const std::function<bool()>& ready) {
  std::vector<GroupRank> gone = Missing(activity.channel, awaited);
  const bool some_remain = std::erase_if(gone, [&](GroupRank peer) { return !IsGone(peer); }) != 0;
  const bool anyone_will_do = awaited.round == 0 && awaited.peer == kAnySource;
  if (gone.empty() ||
      (anyone_will_do && some_remain &&
       std::ranges::all_of(gone, [&](GroupRank peer) { return LeftCleanly(peer); }))) {
    return false;
  }
  // A peer may have done its part just before it went.
  if (ready()) return true;
  FailWithout(activity, gone);
}

void Monitor::WatchOtherHosts(const Activity& activity, Clock::time_point start) {
  const bool is_overdue = Clock::now() - start > tuning::kLostRankGrace;
  std::vector<GroupRank> gone;
  for (GroupRank peer = 0; peer < group_.size(); ++peer) {
    if (group_.IsLocal(peer) || !IsGone(peer)) continue;
    if (LeftCleanly(peer) ? session_->Entered(peer, activity.channel) < activity.sequence
                          : is_overdue) {
      gone.push_back(peer);
    }
  }
  if (!gone.empty()) FailWithout(activity, gone);
}

std::string Monitor::ExplainTimeout(const Activity& activity, Awaited awaited) {
  if (!session_ || IsPointToPoint(activity.summary->kind)) {
    return Cat(group_.Mention(Missing(activity.channel, awaited)), " never arrived");
  }
  // The rank that this one waits for may itself be waiting, so ask who holds them up.
  const std::vector<GroupRank> silent = session_->AskEveryone(activity.channel);
  if (!silent.empty()) {
    return Cat(group_.Mention(silent), awaited.gathering
                                           ? " never arrived"
                                           : " stopped answering in the middle of the call");
  }
  std::vector<GroupRank> absent;
  for (GroupRank peer = 0; peer < group_.size(); ++peer) {
    if (peer != group_.rank && session_->Entered(peer, activity.channel) < activity.sequence) {
      absent.push_back(peer);
    }
  }
  if (absent.empty()) return "all ranks arrived, but the network was too slow";
  return Cat(group_.Mention(absent), " never arrived");
}

void Monitor::CheckDeadline(const Activity& activity, Awaited awaited, Clock::time_point start) {
  const std::chrono::milliseconds limit = activity.timeout.value_or(timeout());
  if (std::chrono::duration<double>(Clock::now() - start) <= limit) return;
  Fail(activity,
       Cat("timed out after ", limit.count(), " ms; ", ExplainTimeout(activity, awaited)));
}

void Monitor::WaitLong(SharedCondition& wakeup, const Activity& activity, Awaited awaited,
                       const std::function<bool()>& ready) {
  const Clock::time_point start = Clock::now();
  const InterruptWatch interrupts;
  // Yielding to an unrelated program loses a whole time slice, whereas a sleeper is woken ahead of
  // it. So only ranks that take turns on a core yield.
  const bool yields = spins_ == 0;
  // Across hosts, the network's threads have better use for the core, and a round is long.
  while (!network_ && Clock::now() - start < (yields ? tuning::kYieldTime : tuning::kSpinTime)) {
    if (ready()) return;
    if (yields) sched_yield();
  }
  while (!wakeup.WaitUnless(ready)) {
    if (ready()) return;
    // Not has_left_, which is set before peers can know that this wait may end.
    if (failed() || LeftCleanly(group_.rank)) {
      // What a peer did before it failed the group still counts.
      if (ready()) return;
      throw CommError(Failure());
    }
    if (WatchPeers(activity, awaited, ready)) return;
    if (awaited.gathering) WatchOtherHosts(activity, start);
    if (interrupts.Interrupted()) Fail(activity, "it was interrupted");
    CheckDeadline(activity, awaited, start);
  }
}

void Monitor::Await(Passage& passage, const Activity& activity, bool gathering) {
  const Clock::time_point start = Clock::now();
  const InterruptWatch interrupts;
  // A transfer may have ended just before its connection, and an interruption can hide that.
  int last_chances = 2;
  while (!session_->Await(passage)) {
    const bool is_hopeless = session_->IsRefused(passage) ||
                             (network_->IsLost(passage.operation.peer) && last_chances-- == 0);
    if (failed() || has_left_) throw CommError(Failure());
    if (is_hopeless) FailWithout(activity, {passage.peer});
    if (gathering) WatchOtherHosts(activity, start);
    if (interrupts.Interrupted()) Fail(activity, "it was interrupted");
    CheckDeadline(activity, {.peer = passage.peer, .gathering = gathering}, start);
  }
}

}  // namespace xla_coll::comm
