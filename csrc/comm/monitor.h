// Every wait of a group goes through here. It keeps the deadline, watches for peers that are gone,
// and spreads the group's first failure to all its ranks.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "comm/diagnostics/summary.h"
#include "comm/net/session.h"
#include "comm/shm/segment.h"

namespace xla_coll::comm {

// The call on whose behalf a thread waits.
struct Activity {
  ChannelId channel;
  uint64_t sequence;  // counted from 1 in each channel, for collectives, sends and receives apart
  const Summary* summary;
  // Without one, the group's applies, as it is at any moment of the wait.
  std::optional<std::chrono::milliseconds> timeout;
};

// Whom a wait is for: all who have not posted `round`, or else `peer`, which may be kAnySource.
struct Awaited {
  uint64_t round = 0;
  GroupRank peer = kAnySource;
  // Whether it lasts until all ranks of all hosts have come to the call.
  bool gathering = false;
};

class Monitor {
 public:
  // Marks this rank as present. `network` is null if the group is on one host.
  Monitor(const GroupInfo& group, const Segment& segment, std::shared_ptr<Network> network,
          std::chrono::milliseconds timeout);
  ~Monitor();

  Session* session() const { return session_.get(); }

  std::chrono::milliseconds timeout() const { return timeout_; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  // Tells the other ranks that this one is gone. Its own waits then throw CommError, and no
  // longer fail the group.
  void Leave();
  bool has_left() const { return has_left_; }

  bool failed() const { return segment_.control().failed_by.load(std::memory_order_acquire) != 0; }
  // Throws CommError with the group's first failure, if it has one.
  void ThrowIfFailed() const {
    if (failed()) throw CommError(Failure());
  }
  // The same, but only once this rank has aborted the group, as each of its failed calls does.
  void ThrowIfAbortedHere() const {
    if (aborted_here_) throw CommError(Failure());
  }
  std::string Failure() const;

  // Fails the group on all its ranks, unless it has failed already.
  void Abort(const std::string& cause);
  void Abort(const Activity& activity, const std::string& cause);
  [[noreturn]] void Fail(const Activity& activity, const std::string& cause);

  // For a group on one host. Throws CommError if it has failed, or if a rank has left it.
  void RequireAllPresent(const Activity& activity);

  // Makes waits give up the core, for when a peer or a network thread may need it to make progress.
  void YieldInsteadOfSpinning() { spins_ = 0; }

  // Whether the peer will receive nothing more.
  bool HasStoppedReceiving(GroupRank peer) const;
  // Whether it said so itself. Unlike the above, this takes no system call.
  bool LeftCleanly(GroupRank peer) const;

  // Returns once `ready` has returned true. It may have effects, and is not called after that.
  template <typename Ready>
  void Wait(SharedCondition& wakeup, const Activity& activity, Awaited awaited,
            const Ready& ready) {
    for (int spins = spins_; spins > 0; --spins) {
      if (ready()) return;
      __builtin_ia32_pause();
    }
    WaitLong(wakeup, activity, awaited, std::cref(ready));
  }

  // Returns once the passage has succeeded. `gathering` is as in Awaited.
  void Await(Passage& passage, const Activity& activity, bool gathering);

  // Returns false while waiting can go on, and true if `ready` holds despite a lost peer.
  // Otherwise fails the group, and throws CommError.
  bool WatchPeers(const Activity& activity, Awaited awaited, const std::function<bool()>& ready);
  // Fails the group if the activity's timeout has passed since `start`.
  void CheckDeadline(const Activity& activity, Awaited awaited,
                     std::chrono::steady_clock::time_point start);

 private:
  void WaitLong(SharedCondition& wakeup, const Activity& activity, Awaited awaited,
                const std::function<bool()>& ready);
  bool Record(const std::string& cause);
  std::vector<GroupRank> Missing(ChannelId channel, Awaited awaited) const;
  bool IsGone(GroupRank peer) const;
  [[noreturn]] void FailWithout(const Activity& activity, const std::vector<GroupRank>& gone);
  // Fails the group if a rank on another host will never come to the call.
  void WatchOtherHosts(const Activity& activity, std::chrono::steady_clock::time_point start);
  std::string ExplainTimeout(const Activity& activity, Awaited awaited);

  const GroupInfo& group_;
  const Segment& segment_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<bool> has_left_ = false;
  std::atomic<bool> aborted_here_ = false;
  int spins_ = tuning::kSpinIterations;
  std::mutex record_mutex_;
  std::shared_ptr<Network> network_;
  std::shared_ptr<Session> session_;
};

}  // namespace xla_coll::comm
