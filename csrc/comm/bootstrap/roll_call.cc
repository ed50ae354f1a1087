#include "comm/bootstrap/roll_call.h"

#include <numeric>
#include <random>
#include <span>

#include "core/error.h"
#include "core/hash.h"

namespace xla_coll::comm {
namespace {

// The first character of an entry. The rest is the answer, or why there is none.
constexpr char kAnswered = '+';
constexpr char kFailed = '!';
constexpr int kAttemptsPerReading = 8;

std::string Nonce() {
  std::random_device random;
  return Cat(random(), ".", random());
}

}  // namespace

RollCall::RollCall(GroupInfo& group, Store& store, Patience patience)
    : group_(group), store_(store), patience_(std::move(patience)), pulses_(group.size()) {}

RollCall::~RollCall() { StopBeating(); }

void RollCall::StopBeating() {
  if (!heart_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    ended_ = true;
  }
  ended_changed_.notify_one();
  heart_.join();
}

// It has a thread of its own, since an answer may take long.
void RollCall::Beat() {
  std::unique_lock lock(mutex_);
  try {
    const std::string key = Cat("pulse/", group_.rank);
    while (!ended_changed_.wait_for(lock, tuning::kHeartbeatInterval, [&] { return ended_; })) {
      store_.Set(key, Nonce());
    }
    // A rank that gave up waiting may come again.
    if (steps_ == 0) store_.Set(key, "");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the exchanges report it
  }
}

std::vector<std::string> RollCall::Begin(const Answer& answer) { return Exchange(answer, true); }

std::vector<std::string> RollCall::Next(const Answer& answer) { return Exchange(answer, false); }

std::vector<std::string> RollCall::Exchange(const Answer& answer, bool is_first) {
  std::string entry;
  std::exception_ptr own_error;
  try {
    entry = kAnswered + answer();
  } catch (const std::exception& error) {
    if (!failure_.empty()) throw CommError(failure_);
    entry = kFailed + std::string(error.what());
    if (dynamic_cast<const CommError*>(&error) == nullptr) own_error = std::current_exception();
  }
  const auto fail_for = [&](GroupRank rank, const std::string& failed, const std::string& more) {
    if (own_error) std::rethrow_exception(own_error);
    Fail(Cat("on ", group_.Mention({rank}), ", ", failed.substr(1), more));
  };

  // A rank that has failed waits for the others too, as it may hold the store.
  std::vector<std::string> entries;
  step_start_ = Clock::now();
  try {
    if (is_first) {
      entries = AgreeOnId(entry);
    } else {
      const std::string topic = Cat(group_.id, "/", steps_.load());
      const std::vector<std::string> keys = Keys(topic);
      store_.Set(keys[group_.rank], entry);
      topics_.push_back(topic);
      while (!store_.Has(keys)) Pause(topic);
      entries = store_.Get(keys);
    }
  } catch (const std::exception& error) {
    if (entry[0] != kFailed) throw;
    if (!failure_.empty()) own_error = nullptr;  // a lost rank may well be its cause
    fail_for(group_.rank, entry, Cat(". Then: ", error.what()));
  }
  ++steps_;
  for (GroupRank rank = 0; rank < group_.size(); ++rank) {
    if (entries[rank][0] == kFailed) fail_for(rank, entries[rank], "");
    entries[rank].erase(0, 1);
  }
  return entries;
}

// Each entry has a new random number before it, and the id is the hash of them all. The ranks read
// again until they all compute the same id, which proves that all they read is current.
std::vector<std::string> RollCall::AgreeOnId(const std::string& entry) {
  const std::vector<std::string> keys = Keys("address");
  store_was_empty_ = !store_.Has({keys[group_.rank]});
  store_.Set(Cat("pulse/", group_.rank), Nonce());
  heart_ = std::thread([this] { Beat(); });
  store_.Set(keys[group_.rank], Nonce() + " " + entry);
  topics_ = {"address"};
  while (true) {
    while (!store_.Has(keys)) Pause("address");
    std::vector<std::string> entries = store_.Get(keys);
    Hash hash;
    for (std::string& each : entries) {
      hash.AddAll(each);
      each.erase(0, each.find(' ') + 1);
    }
    group_.id = hash.value();
    const std::string topic = Cat(group_.id, "/agreed");
    const std::vector<std::string> agreed = Keys(topic);
    store_.Set(agreed[group_.rank], "1");
    if (topics_.back() != topic) topics_.push_back(topic);
    for (int attempt = 0; attempt < kAttemptsPerReading; ++attempt) {
      if (store_.Has(agreed)) return entries;
      Pause(topic);
    }
  }
}

std::vector<std::string> RollCall::Keys(const std::string& topic) const {
  std::vector<std::string> keys;
  keys.reserve(group_.size());
  for (GroupRank rank = 0; rank < group_.size(); ++rank) {
    keys.push_back(topic + "/" + std::to_string(rank));
  }
  return keys;
}

std::vector<GroupRank> RollCall::Dead() {
  const std::vector<std::string> keys = Keys("pulse");
  const std::vector<std::string> beats =
      store_.Has(keys) ? store_.Get(keys) : std::vector<std::string>(keys.size());
  const Clock::time_point now = Clock::now();
  std::vector<GroupRank> dead;
  for (GroupRank rank = 0; rank < group_.size(); ++rank) {
    Pulse& pulse = pulses_[rank];
    if (beats[rank] != pulse.beat) pulse = {beats[rank], now, !pulse.beat.empty()};
    // Otherwise the beat may be from an earlier attempt, and the rank merely late.
    const bool has_come =
        !pulse.beat.empty() && (steps_ > 0 || store_was_empty_ || pulse.has_changed);
    if (rank != group_.rank && ((has_come && now - pulse.since > patience_.max_silence) ||
                                (patience_.has_died && patience_.has_died(group_.members[rank])))) {
      dead.push_back(rank);
    }
  }
  return dead;
}

void RollCall::Pause(const std::string& topic) {
  if (interrupts_.Interrupted()) Fail("it was interrupted");
  const auto missing_among = [&](std::vector<GroupRank> ranks) {
    std::erase_if(ranks, [&](GroupRank rank) { return store_.Has({Cat(topic, "/", rank)}); });
    return ranks;
  };
  const Clock::time_point now = Clock::now();
  if (now - last_watch_ > tuning::kHeartbeatInterval) {
    last_watch_ = now;
    std::vector<GroupRank> exited;
    for (GroupRank rank = 0; rank < group_.size(); ++rank) {
      if (patience_.has_exited(group_.members[rank])) exited.push_back(rank);
    }
    if (const auto missing = missing_among(exited); !missing.empty()) {
      Fail(Cat(group_.Mention(missing), " exited without taking part"));
    }
    if (const auto dead = missing_among(Dead()); !dead.empty()) {
      Fail(Cat(group_.Mention(dead), " died, or stopped answering"));
    }
  }
  // In the clock's own unit, a long timeout would overflow.
  if (std::chrono::duration<double>(now - start_) > patience_.timeout) {
    std::vector<GroupRank> all(group_.size());
    std::iota(all.begin(), all.end(), 0);
    if (const auto missing = missing_among(all); !missing.empty()) {
      Fail(Cat("timed out; ", group_.Mention(missing), " never arrived"));
    }
  }
  // Quick while the ranks are close together, and light on the store when one is late, or when they
  // are many.
  std::this_thread::sleep_for(std::clamp<Clock::duration>(
      (now - step_start_) / 8 + std::chrono::microseconds(2) * group_.size() * group_.size(),
      std::chrono::microseconds(50), tuning::kWatchInterval));
}

// All ranks have answered in the last exchange, so only its keys and the pulses may still be read.
// Those go with the last rank that ends.
void RollCall::End() {
  StopBeating();
  try {
    for (const std::string& topic : std::span(topics_).first(topics_.size() - 1)) {
      store_.Delete(Cat(topic, "/", group_.rank));
    }
    const std::string count = Cat(group_.id, "/ended");
    if (store_.Increment(count) < group_.size()) return;
    for (const std::string& key : Keys(topics_.back())) store_.Delete(key);
    for (const std::string& key : Keys("pulse")) store_.Delete(key);
    store_.Delete(count);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): not every store can delete
  }
}

void RollCall::Await(const std::function<bool()>& has_come) {
  while (!has_come()) {
    if (interrupts_.Interrupted()) Fail("it was interrupted");
    if (std::chrono::duration<double>(Clock::now() - start_) > patience_.timeout) {
      Fail("a rank on this host stopped answering");
    }
  }
}

void RollCall::Fail(const std::string& cause) {
  failure_ = Cat("could not create group '", group_.name, "': ", cause);
  throw CommError(failure_);
}

}  // namespace xla_coll::comm
