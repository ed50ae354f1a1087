#include "comm/queue/track.h"

#include <algorithm>

namespace xla_coll::comm {

void Track::PushBack(Request& request) {
  request.ticket_ = ++last_ticket_;
  if (front_ == nullptr) {
    front_ = &request;
  } else {
    rest_.push_back(&request);
  }
}

void Track::PushFront(Request& request) {
  if (front_ != nullptr) rest_.push_front(front_);
  front_ = &request;
}

void Track::Pop() {
  passed_ = std::max(passed_, front_->ticket_);
  front_ = nullptr;
  if (!rest_.empty()) {
    front_ = rest_.front();
    rest_.pop_front();
    if (ahead.empty()) return;
    task = std::move(ahead.front());
    ahead.pop_front();
  } else if (indexed_from_ != indexed_through_) {
    Forget();
  }
}

void Track::Forget() {
  uses_.Clear();
  writes_.Clear();
  indexed_from_ = indexed_through_ = passed_;
}

void Track::Index(const Request& request) {
  if (request.ticket_ <= indexed_through_) return;
  request.VisitUses([&](ByteRange range, bool is_written) {
    uses_.Add(range, request.ticket_);
    if (is_written) writes_.Add(range, request.ticket_);
  });
  indexed_through_ = request.ticket_;
}

uint64_t Track::LastConflict(const Request& later) {
  if (front_ == nullptr) return 0;
  // Starting over once most entries are stale bounds the memory, at a constant cost for each.
  if (passed_ - indexed_from_ > rest_.size()) Forget();
  Index(*front_);
  const auto unindexed = std::ranges::upper_bound(
      rest_, indexed_through_, {}, [](const Request* each) { return each->ticket_; });
  std::for_each(unindexed, rest_.end(), [&](const Request* each) { Index(*each); });

  uint64_t last = 0;
  later.VisitUses([&](ByteRange range, bool is_written) {
    last = std::max(last, (is_written ? uses_ : writes_).Find(range));
  });
  return last;
}

}  // namespace xla_coll::comm
