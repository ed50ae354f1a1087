// The open sends and receives that have a deadline although no thread waits for them. Of those with
// one peer, only the oldest is watched: its deadline comes first, and a lost peer fails them all.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/monitor.h"
#include "comm/queue/request.h"

namespace xla_coll::comm {

// Whom an open request waits for.
inline Awaited PeerOf(const Request& request) {
  const Call& call = request.plan().call;
  return {.peer = call.peer, .lingers = call.kind == Kind::kSend};
}

class WatchList {
 public:
  void Add(const std::shared_ptr<Request>& request);
  // The sends that have not ended.
  std::vector<std::shared_ptr<Request>> Sends();

  // For one thread. Fails the group if a request is overdue or has lost its peer, unless `collect`
  // then finds that something has arrived. Returns whether any request is left.
  bool Check(Monitor& monitor, const std::function<bool()>& collect);

 private:
  class Entry final : public Wait {
   public:
    explicit Entry(const std::shared_ptr<Request>& open);
    bool IsOver() override { return (*collect)() || !watched->is_open(); }

    std::weak_ptr<Request> request;
    // During a check.
    const Request* watched = nullptr;
    const std::function<bool()>* collect = nullptr;
  };

  // Returns false if the request has ended.
  static bool Check(Entry& entry, Monitor& monitor, const std::function<bool()>& collect);

  std::mutex mutex_;
  std::map<std::pair<Kind, GroupRank>, std::deque<Entry>> entries_;
};

}  // namespace xla_coll::comm
