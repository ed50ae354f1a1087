// The requests of one sort that wait for their turn: collectives, sends or receives. The queue's
// lock guards a track, but for the tasks, which belong to the thread that drives it.
#pragma once

#include <deque>

#include "comm/progress/task.h"
#include "comm/queue/last_uses.h"
#include "comm/queue/request.h"

namespace xla_coll::comm {

class Track {
 public:
  // The request whose turn it is, or null.
  Request* front() const { return front_; }
  // Whether the request with that ticket has left the track.
  bool HasPassed(uint64_t ticket) const { return passed_ >= ticket; }
  uint64_t last_ticket() const { return last_ticket_; }

  // The first request behind the front that has not started, or null.
  Request* FirstUnstarted() const {
    return ahead.size() < rest_.size() ? rest_[ahead.size()] : nullptr;
  }

  void PushBack(Request& request);
  // For a request that goes before the one in front, which must not have started.
  void PushFront(Request& request);
  void Pop();

  // The ticket of the last request here that writes what `later` uses, or uses what it writes.
  uint64_t LastConflict(const Request& later);

  Task<> task;               // of the request in front, once that has started
  std::deque<Task<>> ahead;  // of the requests behind it that have started too
  bool is_driven = false;    // by a thread that does not hold the lock
  int waiters = 0;           // threads that would drive it

 private:
  void Index(const Request& request);
  void Forget();

  Request* front_ = nullptr;  // apart from the rest, so that a lone call allocates nothing
  std::deque<Request*> rest_;
  uint64_t last_ticket_ = 0;
  uint64_t passed_ = 0;

  // Of the requests with tickets in (indexed_from_, indexed_through_], brought up to date on
  // demand.
  LastUses uses_;
  LastUses writes_;
  uint64_t indexed_from_ = 0;
  uint64_t indexed_through_ = 0;
};

}  // namespace xla_coll::comm
