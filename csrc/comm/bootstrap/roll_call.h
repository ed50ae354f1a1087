// Exchanges among the ranks of a new group, through a store. They share one deadline, and a rank
// that fails or dies in between is named on all the others.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "comm/group_info.h"
#include "comm/process/interrupt.h"
#include "comm/tuning.h"

namespace xla_coll::comm {

// A key-value store that all ranks of the group reach. Any thread may call.
class Store {
 public:
  virtual ~Store() = default;
  virtual void Set(const std::string& key, const std::string& value) = 0;
  virtual bool Has(const std::vector<std::string>& keys) = 0;
  // The keys must be there.
  virtual std::vector<std::string> Get(const std::vector<std::string>& keys) = 0;
  // Adds one to a number that starts at zero, and returns the sum.
  virtual int64_t Increment(const std::string& key) = 0;
  virtual void Delete(const std::string& key) = 0;
};

struct Patience {
  std::chrono::milliseconds timeout{};
  // What an existing group knows about a member, if there is one.
  std::function<bool(GlobalRank)> has_died;
  std::chrono::milliseconds max_silence = tuning::kMaxSilence;
  // Whether the launcher knows that a member's program has come to its end.
  std::function<bool(GlobalRank)> has_exited = [](GlobalRank) { return false; };
};

class RollCall {
 public:
  using Answer = std::function<std::string()>;

  RollCall(GroupInfo& group, Store& store, Patience patience);
  ~RollCall();

  // Both return the answer of every rank. If one throws, all do. An answer may make exchanges of
  // its own.
  //
  // The first exchange sets the group's id. The store may hold what an earlier attempt left there.
  std::vector<std::string> Begin(const Answer& answer);
  std::vector<std::string> Next(const Answer& answer);

  // After the last exchange. Removes the group's keys, which would otherwise fill the store.
  void End();

  // For a rank of this host. Calls `has_come`, which must itself wait a little, until it is true.
  void Await(const std::function<bool()>& has_come);
  [[noreturn]] void Fail(const std::string& cause);

 private:
  using Clock = std::chrono::steady_clock;
  struct Pulse {
    std::string beat;
    Clock::time_point since;
    bool has_changed = false;
  };

  std::vector<std::string> Exchange(const Answer& answer, bool is_first);
  std::vector<std::string> AgreeOnId(const std::string& entry);
  std::vector<std::string> Keys(const std::string& topic) const;
  void Pause(const std::string& topic);
  std::vector<GroupRank> Dead();
  void Beat();
  void StopBeating();

  GroupInfo& group_;
  Store& store_;
  Patience patience_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point step_start_ = start_;
  Clock::time_point last_watch_ = start_;
  InterruptWatch interrupts_;
  std::atomic<int> steps_ = 0;
  bool store_was_empty_ = false;
  std::string failure_;
  std::vector<std::string> topics_;  // under which this rank has set a key, the latest last
  std::vector<Pulse> pulses_;

  std::mutex mutex_;
  std::condition_variable ended_changed_;
  bool ended_ = false;
  std::thread heart_;
};

}  // namespace xla_coll::comm
