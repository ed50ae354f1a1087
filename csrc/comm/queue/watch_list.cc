#include "comm/queue/watch_list.h"

namespace xla_coll::comm {

WatchList::Entry::Entry(const std::shared_ptr<Request>& open)
    : Wait(Signal::kOwn, open->activity(), PeerOf(*open)), request(open) {
  StartClock();
}

void WatchList::Add(const std::shared_ptr<Request>& request) {
  const Call& call = request->plan().call;
  const std::lock_guard lock(mutex_);
  entries_[{call.kind, call.peer}].emplace_back(request);
}

std::vector<std::shared_ptr<Request>> WatchList::Sends() {
  std::vector<std::shared_ptr<Request>> sends;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, entries] : entries_) {
    if (key.first != Kind::kSend) continue;
    for (const Entry& entry : entries) {
      if (auto request = entry.request.lock()) sends.push_back(std::move(request));
    }
  }
  return sends;
}

bool WatchList::Check(Monitor& monitor, const std::function<bool()>& collect) {
  std::unique_lock lock(mutex_);
  for (auto each = entries_.begin(); each != entries_.end();) {
    // Other threads only add, which moves neither a deque nor its entries.
    Entry& oldest = each->second.front();
    lock.unlock();
    const bool has_ended = !Check(oldest, monitor, collect);
    lock.lock();
    if (has_ended) each->second.pop_front();
    if (each->second.empty()) {
      each = entries_.erase(each);
    } else if (!has_ended) {
      ++each;
    }
  }
  return !entries_.empty();
}

bool WatchList::Check(Entry& entry, Monitor& monitor, const std::function<bool()>& collect) {
  const std::shared_ptr<Request> request = entry.request.lock();
  if (!request || request->has_ended()) return false;
  if (!request->is_open()) return true;
  entry.watched = request.get();
  entry.collect = &collect;
  try {
    monitor.WatchIfDue(entry);
  } catch (const CommError& error) {
    monitor.Abort(request->activity(), error.what());
    collect();
  }
  return true;
}

}  // namespace xla_coll::comm
