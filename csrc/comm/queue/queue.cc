#include "comm/queue/queue.h"

#include <algorithm>

#include "comm/process/unread_failures.h"

namespace xla_coll::comm {
namespace {

// What a callback thread is doing.
struct CurrentCallback {
  const void* counter = nullptr;  // its queue's
  Queue* turn_of = nullptr;
  uint64_t turn = 0;
};
thread_local CurrentCallback current_callback;

Clock::time_point Later(Request::Timeout limit) {
  constexpr Request::Timeout kCentury = std::chrono::years(100);  // more would overflow the clock
  return Clock::now() + std::min(limit, kCentury);
}

}  // namespace

Queue::Queue(const std::shared_ptr<const GroupInfo>& group, const Segment& segment,
             Monitor& monitor, ChannelId id)
    : group_(*group), monitor_(monitor), id_(id), endpoint_(group, segment, monitor, id) {}

Track& Queue::TrackOf(const Request& request) {
  const Kind kind = request.plan_ ? request.plan().call.kind : Kind::kBarrier;
  if (!IsPointToPoint(kind)) return tracks_[kCollectives];
  return tracks_[kind == Kind::kSend ? kSends : kReceives];
}

// For a callback that has its turn, all collectives that are queued come later.
uint64_t Queue::LastConflict(const Request& request) {
  return HasTurn() ? 0 : tracks_[kCollectives].LastConflict(request);
}

void Queue::Enqueue(Request& request, Lock& lock) {
  Track& own = TrackOf(request);
  Track& collectives = tracks_[kCollectives];
  if (&own != &collectives) {
    // It waits outside its track, where it would hold up the messages of an earlier callback.
    if (const uint64_t ticket = LastConflict(request)) {
      DriveUntil(collectives, lock, kForever, [&] { return collectives.HasPassed(ticket); });
    }
  } else if (request.may_overlap_) {
    request.after_ = LastConflict(request);
  }
  if (is_closed_) throw CommError(group_.DestroyedMessage());
  &own == &collectives&& HasTurn() ? own.PushFront(request) : own.PushBack(request);
}

bool Queue::HoldsUp(const Request& message) {
  const std::lock_guard lock(mutex_);
  return TrackOf(message).front() != nullptr ||
         !tracks_[kCollectives].HasPassed(LastConflict(message));
}

void Queue::Submit(const std::shared_ptr<Request>& request) {
  progress_.Start();
  request->may_overlap_ = endpoint_.MayOverlap(*request);
  Lock lock(mutex_);
  Enqueue(*request, lock);
  Track& track = TrackOf(*request);
  if (request->ticket_ == 0) {
    DriveUntil(track, lock, kForever, [&] { return request->has_ended(); });
    return;
  }
  request->owner_ = request;
  last_submitted_.at(&track - tracks_.data()) = request->ticket_;
  const Summary& summary = request->plan().summary;
  if (IsPointToPoint(summary.kind)) {
    DriveUntil(track, lock, kForever, [&] { return request->has_started(); });
  } else if (request->may_overlap_) {
    if (CanDrive(track) && track.front()->may_overlap_) Drive(track, lock, kAtOnce);
  } else if (summary.bytes <= tuning::kEagerBytes && track.front() == request.get() &&
             CanDrive(track)) {
    Drive(track, lock, kAtOnce);  // which takes less time than leaving it to another thread
  }
  if (request->has_ended()) return HandOver();
  if (summary.kind == Kind::kSend) Watch(request);
  progress_.Announce(*this, summary.bytes >= tuning::kUrgentBytes ? Urgency::kNow : Urgency::kSoon);
}

void Queue::Run(Request& request) {
  Lock lock(mutex_);
  Enqueue(request, lock);
  DriveUntil(TrackOf(request), lock, kForever, [&] { return request.has_started(); });
  lock.unlock();
  if (!request.has_ended()) AwaitOpen(request, request.activity().timeout);
  if (request.failure()) throw CommError(*request.failure());
}

bool Queue::Wait(Request& request, std::optional<Request::Timeout> limit) {
  if (request.has_ended()) return true;
  const Clock::time_point until = limit ? Later(*limit) : kForever;
  Lock lock(mutex_);
  if (!DriveUntil(TrackOf(request), lock, until, [&] { return request.has_started(); }))
    return false;
  lock.unlock();
  if (!request.has_ended()) AwaitOpen(request, limit);
  return true;
}

bool Queue::Test(const std::shared_ptr<Request>& request) {
  if (request->has_ended()) return true;
  monitor_.PollWire();
  Lock lock(mutex_);
  Track& track = TrackOf(*request);
  if (!request->has_started() && CanDrive(track)) {
    Drive(track, lock, kAtOnce);
    HandOver();
  }
  if (request->first_tested_ == Clock::time_point()) request->first_tested_ = Clock::now();
  const Clock::time_point first_tested = request->first_tested_;
  lock.unlock();
  if (!request->has_started()) return false;
  while (request->is_open() && Collect()) {
  }
  if (request->is_open() && request->plan().call.kind == Kind::kRecv) {
    Until wait(Signal::kOwn, request->activity(), PeerOf(*request),
               [&] { return Collect() || !request->is_open(); });
    wait.StartClock(first_tested);
    try {
      monitor_.WatchIfDue(wait);
    } catch (const CommError& error) {
      monitor_.Abort(request->activity(), error.what());
      Collect();
    }
  }
  return request->has_ended();
}

void Queue::Watch(const std::shared_ptr<Request>& request) {
  if (request->has_ended() || std::exchange(request->is_watched_, true)) return;
  watched_.Add(request);
  progress_.Announce(*this, Urgency::kSoon);
}

void Queue::Then(const std::shared_ptr<Request>& request, Callback callback) {
  const std::lock_guard lock(mutex_);
  if (request->has_ended()) return Dispatch(std::move(callback));
  request->callback_ = std::move(callback);
  if (request->plan().call.kind == Kind::kRecv) Watch(request);
  progress_.Announce(*this, Urgency::kNow);
}

uint64_t Queue::ThenInTurn(Callback callback) {
  progress_.Start();
  const auto turn = std::make_shared<Request>(nullptr, Buffers());
  turn->callback_ = std::move(callback);
  const std::lock_guard lock(mutex_);
  if (HasTurn()) EndTurn();  // it wants the future of a later call
  if (is_closed_) {
    Dispatch(std::move(turn->callback_));
    return 0;
  }
  turn->owner_ = turn;
  tracks_[kCollectives].PushBack(*turn);
  progress_.Announce(*this, Urgency::kNow);
  return last_submitted_[kCollectives] = turn->ticket_;
}

bool Queue::AwaitTurn(uint64_t ticket, bool waits) {
  Lock lock(mutex_);
  Track& track = tracks_[kCollectives];
  return DriveUntil(track, lock, waits ? kForever : Clock::now(),
                    [&] { return track.HasPassed(ticket); });
}

bool Queue::IsIdle() {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(tracks_, [](const Track& track) { return track.front() == nullptr; });
}

bool Queue::CanDrive(const Track& track) const {
  const Request* front = track.front();
  if (front == nullptr || track.is_driven) return false;
  return &track != &tracks_[kCollectives] || turn_ == 0 || (HasTurn() && front->ticket_ == 0);
}

bool Queue::StartAhead(Track& track, Lock& lock) {
  Request& front = *track.front();
  if (!front.may_overlap_ || turn_ != 0) return false;
  const size_t before = track.ahead.size();
  while (track.ahead.size() + 1 < tuning::kCells) {
    Request* next = track.FirstUnstarted();
    if (next == nullptr || !next->may_overlap_ || !track.HasPassed(next->after_)) break;
    lock.unlock();
    if (!track.task) track.task = endpoint_.StartAhead(front);
    track.ahead.push_back(endpoint_.StartAhead(*next));
    lock.lock();
  }
  return track.ahead.size() != before;
}

bool Queue::Drive(Track& track, Lock& lock, Clock::time_point until) {
  using enum Endpoint::Outcome;
  Request& request = *track.front();
  if (!request.plan_) {
    BeginTurn(request);
    return true;
  }
  track.is_driven = true;
  const bool has_started_any = StartAhead(track, lock);
  lock.unlock();
  const Endpoint::Outcome outcome = endpoint_.Step(request, track.task, until);
  lock.lock();
  if (outcome == kOpen || outcome == kOver) track.Pop();
  if (outcome == kOpen) {
    request.stage_ = Request::Stage::kOpen;
    ++open_;
    if (request.owner_) progress_.Announce(*this, Urgency::kSoon);
    endpoint_.Open(request);
    if (collectors_ != 0) monitor_.NotifyOwn();  // its message may be there already
  }
  track.is_driven = false;
  if (sleepers_ != 0) changed_.notify_all();
  if (outcome == kOver) End(request, lock);
  return has_started_any || outcome != kStalled;
}

template <typename Condition>
bool Queue::DriveUntil(Track& track, Lock& lock, Clock::time_point until,
                       const Condition& has_passed) {
  ++track.waiters;
  while (!has_passed()) {
    if (CanDrive(track)) {
      Drive(track, lock, until);
    } else if (HasTurn() && !track.is_driven) {
      EndTurn();
    } else {
      AwaitChange(lock, until);
    }
    if (until != kForever && Clock::now() >= until) break;
  }
  --track.waiters;
  HandOver();
  return has_passed();
}

// Whatever holds up a track keeps its own deadline, except for a callback.
void Queue::AwaitChange(Lock& lock, Clock::time_point until) {
  ++sleepers_;
  changed_.wait_until(lock, std::min(until, Clock::now() + tuning::kWatchInterval));
  --sleepers_;
  WatchTurn();
}

void Queue::WatchTurn() {
  if (turn_ == 0 || tracks_[kCollectives].is_driven) return;
  const bool is_overdue =
      std::chrono::duration<double>(Clock::now() - turn_active_) > monitor_.timeout();
  if (!is_overdue && !InterruptIsPending()) return;
  monitor_.Abort(Cat("on ", group_.Mention({group_.rank}), ", a call of group '", group_.name,
                     "' waited for the callback of an earlier future, until ",
                     is_overdue
                         ? "it timed out; a callback must not wait for a later future of its group"
                         : "it was interrupted"));
  EndTurn();
}

void Queue::HandOver() {
  const auto is_left_over = [](const Track& track) { return track.front() != nullptr; };
  if (std::ranges::any_of(tracks_, is_left_over)) progress_.Announce(*this, Urgency::kSoon);
}

void Queue::End(Request& request, Lock& lock) {
  if (request.ticket_ == 0) turn_active_ = Clock::now();
  if (const auto& failure = request.failure();
      failure && request.is_watched_ && !monitor_.has_left()) {
    NoteFailure(*failure);
  }
  std::shared_ptr<Request> owner = std::move(request.owner_);
  Callback callback = std::exchange(request.callback_, nullptr);
  request.stage_ = Request::Stage::kEnded;  // its caller may now destroy it
  // Freeing a framework's tensors may need Python's lock.
  if (callback || owner.use_count() == 1) {
    Dispatch([callback = std::move(callback), owner = std::move(owner)] {
      if (callback) callback();
    });
  } else if (owner) {
    lock.unlock();
    owner.reset();
    lock.lock();
  }
}

void Queue::Dispatch(Callback callback) {
  ++*callbacks_;
  progress_.Post([counter = callbacks_, callback = std::move(callback)]() mutable {
    current_callback = {counter.get()};
    std::exchange(callback, nullptr)();
    current_callback = {};
    --*counter;
    counter->notify_all();
  });
}

void Queue::BeginTurn(Request& turn) {
  tracks_[kCollectives].Pop();
  if (sleepers_ != 0) changed_.notify_all();
  const std::shared_ptr<Request> owner = std::move(turn.owner_);
  turn_ = ++turns_;
  turn_active_ = Clock::now();
  Dispatch([this, number = turn_, callback = std::exchange(turn.callback_, nullptr)] {
    current_callback.turn_of = this;
    current_callback.turn = number;
    callback();
    if (current_callback.turn_of == nullptr) return;  // and the queue may be gone
    const std::lock_guard lock(mutex_);
    if (HasTurn()) EndTurn();
    current_callback.turn_of = nullptr;
  });
}

bool Queue::HasTurn() const {
  return turn_ != 0 && current_callback.turn_of == this && current_callback.turn == turn_;
}

void Queue::EndTurn() {
  turn_ = 0;
  changed_.notify_all();
  if (tracks_[kCollectives].front() != nullptr) progress_.Announce(*this, Urgency::kNow);
}

bool Queue::Collect() {
  thread_local Endpoint::Requests kept;
  Endpoint::Requests over = std::move(kept);
  over.clear();
  const bool moved = endpoint_.Collect(over);
  if (!over.empty()) {
    Lock lock(mutex_);
    open_ -= over.size();
    for (Request* request : over) End(*request, lock);
    if (collectors_ != 0) monitor_.NotifyOwn();  // one of them may have been waiting for these
  }
  kept = std::move(over);
  return moved;
}

void Queue::AwaitOpen(Request& request, std::optional<Request::Timeout> timeout) {
  Activity activity = request.activity();
  activity.timeout = timeout;
  Until wait(Signal::kOwn, activity, PeerOf(request),
             [&] { return !request.is_open() || Collect() || !request.is_open(); });
  ++collectors_;
  while (!request.has_ended()) {
    try {
      monitor_.Block(wait);
      // Any message ends that wait, so a steady flow of others would put off its deadline.
      if (!request.has_ended()) monitor_.WatchIfDue(wait);
    } catch (const CommError& error) {
      monitor_.Abort(activity, error.what());
      Collect();
    }
  }
  if (--collectors_ == 0 && open_ != 0) progress_.Announce(*this, Urgency::kSoon);
  if (request.failure() && !monitor_.has_left()) NoteFailure(*request.failure());
}

ProgressThread::Client::Status Queue::Advance() {
  Status status;
  Lock lock(mutex_);
  if (tracks_[kCollectives].front() != nullptr) WatchTurn();
  for (Track& track : tracks_) {
    status.has_work |= track.front() != nullptr;
    if (track.waiters != 0 || !CanDrive(track)) continue;
    status.has_moved |= Drive(track, lock, kAtOnce);
    status.is_worth_spinning |= monitor_.spins();
    status.needs_wire = true;
  }
  lock.unlock();
  const auto collect = [&] { return Collect(); };
  if (open_ != 0 && collectors_ == 0) {
    status.has_moved |= Collect();
    status.needs_wire = true;
  }
  status.has_work |= watched_.Check(monitor_, collect) || open_ != 0;
  status.needs_wire &= monitor_.session() != nullptr;
  return status;
}

void Queue::Listen(bool listens) {
  std::array<bool, 2> wanted{};
  if (listens) {
    const std::lock_guard lock(mutex_);
    const auto is_ours = [](const Track& track) {
      return track.front() != nullptr && track.waiters == 0;
    };
    wanted = {is_ours(tracks_[kCollectives]),
              std::ranges::any_of(tracks_, is_ours) || (open_ != 0 && collectors_ == 0)};
  }
  for (const Signal signal : {Signal::kRound, Signal::kOwn}) {
    const auto index = static_cast<size_t>(signal);
    if (std::exchange(is_listening_.at(index), wanted.at(index)) != wanted.at(index)) {
      monitor_.Listen(signal, id_, wanted.at(index));
    }
  }
}

void Queue::Flush() {
  Lock lock(mutex_);
  if (HasTurn()) EndTurn();
  for (size_t sort = 0; sort < kSorts; ++sort) {
    Track& track = tracks_.at(sort);
    DriveUntil(track, lock, kForever, [&] {
      return track.HasPassed(last_submitted_.at(sort)) && (sort != kCollectives || turn_ == 0);
    });
  }
  lock.unlock();
  for (const auto& send : watched_.Sends()) Wait(*send);
}

void Queue::Close() {
  Lock lock(mutex_);
  if (std::exchange(is_closed_, true)) return;
  lock.unlock();
  Flush();
  Collect();
  progress_.Remove(*this);
  if (current_callback.turn_of == this) current_callback.turn_of = nullptr;
  const int own = current_callback.counter == callbacks_.get() ? 1 : 0;
  for (int running = *callbacks_; running != own; running = *callbacks_) callbacks_->wait(running);
}

}  // namespace xla_coll::comm
