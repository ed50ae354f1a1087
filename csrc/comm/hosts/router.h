// Carries parcels among the leaders of all hosts, and compares their signatures, in as many steps
// as the logarithm of the hosts. In step k, each leader sends one bundle to the leader 2^k hosts
// ahead, as in Bruck's algorithms. The steps are the same for every call, so they also fit together
// when the calls do not.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "comm/hosts/topology.h"
#include "comm/monitor.h"
#include "comm/progress/task.h"

namespace xla_coll::comm {

struct Parcel {
  static constexpr int kEveryHost = -1;

  // It travels before the bytes. Its size keeps them aligned.
  struct alignas(16) Label {
    int source = 0;
    int target = kEveryHost;
    uint64_t bytes = 0;
    uint64_t balance = 0;  // the source's sum of Plan::balance, in a parcel for every host
  };

  Label label;
  std::byte* data = nullptr;
};

// For the leader of a host, and one thread at a time.
class Router {
 public:
  Router(const Topology& topology, Monitor& monitor, ChannelId channel);

  // Takes this host's parcels, and replaces them by those for this host, which last until Finish.
  // Their sizes are multiples of 16. At no step may a host hold more than tuning::kBundleBytes, or
  // two parcels for each host. Returns false, on all hosts, unless all have the same signature and
  // `agreed`.
  Task<bool> Exchange(uint64_t signature, bool agreed, std::vector<Parcel>& parcels,
                const Activity& activity);
  // Follows each Exchange.
  Task<> Finish(const Activity& activity);

 private:
  struct alignas(16) Cover {
    uint64_t signature;
    uint32_t parcels;
    uint32_t agreed;  // by all of whom the sender has heard
  };
  struct Step {
    int distance;
    GroupRank to, from;
    // Receives are started two calls ahead, so that a bundle need not wait to be asked for.
    std::deque<Transfer> incoming;
    Transfer outgoing;
  };

  void Expect(Step& step, Buffer buffer);
  void Send(Step& step, Cover cover, std::vector<Parcel>& parcels);
  void Unpack(std::byte* bundle, std::vector<Parcel>& parcels) const;

  const Topology& topology_;
  Session& session_;
  ChannelId channel_;
  size_t capacity_;
  std::vector<Step> steps_;
};

}  // namespace xla_coll::comm
