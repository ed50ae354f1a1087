#include "comm/hosts/router.h"

#include <cstring>

#include "comm/hosts/completion.h"
#include "core/limits.h"

namespace xla_coll::comm {

Router::Router(const Topology& topology, Monitor& monitor, ChannelId channel)
    : topology_(topology),
      session_(*monitor.session()),
      channel_(channel),
      capacity_(sizeof(Cover) + 2 * sizeof(Parcel::Label) * topology.hosts() +
                tuning::kBundleBytes) {
  static_assert(sizeof(Cover) + 2 * sizeof(Parcel::Label) * kMaxRanks + tuning::kBundleBytes <=
                tuning::kMaxTransferBytes);
  const auto leader = [&](int steps) { return topology.RanksOn(topology.Ahead(steps))[0]; };
  steps_ = std::vector<Step>(std::bit_width(topology.hosts() - 1U));
  int distance = 1;
  for (Step& step : steps_) {
    step.distance = distance;
    step.to = leader(distance);
    step.from = leader(-distance);
    distance *= 2;
  }
}

void Router::Expect(Step& step, Buffer buffer) {
  step.incoming.push_back(
      session_.Receive(step.from, channel_, Lane::kBundles, buffer.First(capacity_)));
  step.incoming.back().buffer = std::move(buffer);
}

void Router::Send(Step& step, Cover cover, std::vector<Parcel>& parcels) {
  const int hosts = topology_.hosts();
  // A parcel for every host spreads along a binomial tree. Another covers its distance bit by bit.
  const auto goes = [&](const Parcel& parcel) {
    if (parcel.label.target == Parcel::kEveryHost) {
      return topology_.Ahead(-parcel.label.source) + step.distance < hosts;
    }
    return ((parcel.label.target - topology_.here() + hosts) % hosts & step.distance) != 0;
  };
  size_t bytes = sizeof(cover);
  for (const Parcel& parcel : parcels) {
    if (!goes(parcel)) continue;
    ++cover.parcels;
    bytes += sizeof(parcel.label) + parcel.label.bytes;
  }
  if (bytes > capacity_) throw CommError("a bundle is too large");

  Buffer bundle = session_.network().pool().Take(bytes);
  std::byte* next = bundle.data();
  const auto append = [&](const void* data, size_t size) {
    next = std::copy_n(static_cast<const std::byte*>(data), size, next);
  };
  append(&cover, sizeof(cover));
  for (const Parcel& parcel : parcels) {
    if (!goes(parcel)) continue;
    append(&parcel.label, sizeof(parcel.label));
    append(parcel.data, parcel.label.bytes);
  }
  std::erase_if(parcels, [&](const Parcel& parcel) {
    return parcel.label.target != Parcel::kEveryHost && goes(parcel);
  });
  step.outgoing = session_.Send(step.to, channel_, Lane::kBundles, bundle.First(bytes));
  step.outgoing.buffer = std::move(bundle);
}

void Router::Unpack(std::byte* bundle, std::vector<Parcel>& parcels) const {
  size_t offset = sizeof(Cover);
  const auto take = [&](size_t bytes) {
    if (bytes > capacity_ - offset) throw CommError("a malformed bundle arrived");
    return bundle + std::exchange(offset, offset + bytes);
  };
  for (uint32_t left = reinterpret_cast<const Cover*>(bundle)->parcels; left != 0; --left) {
    const auto label = *reinterpret_cast<const Parcel::Label*>(take(sizeof(Parcel::Label)));
    if (label.source < 0 || label.source >= topology_.hosts()) {
      throw CommError("a malformed bundle arrived");
    }
    parcels.push_back({label, take(label.bytes)});
  }
}

Task<bool> Router::Exchange(uint64_t signature, bool agreed, std::vector<Parcel>& parcels,
                      const Activity& activity) {
  for (Step& step : steps_) {
    while (step.incoming.size() < 2) Expect(step, Buffer(capacity_));
  }
  for (Step& step : steps_) {
    if (!agreed) parcels.clear();
    Send(step, {signature, 0, agreed}, parcels);
    Transfer& incoming = step.incoming.front();
    Completion arrived(incoming, activity, /*gathering=*/true);
    co_await arrived;
    std::byte* bundle = incoming.buffer.data();
    const Cover& cover = *reinterpret_cast<const Cover*>(bundle);
    agreed = agreed && cover.agreed != 0 && cover.signature == signature;
    if (agreed) Unpack(bundle, parcels);
  }
  co_return agreed;
}

Task<> Router::Finish(const Activity& activity) {
  for (Step& step : steps_) {
    Buffer buffer = std::move(step.incoming.front().buffer);
    step.incoming.pop_front();
    Expect(step, std::move(buffer));
  }
  for (Step& step : steps_) {
    Completion sent(step.outgoing, activity);
    co_await sent;
    session_.network().pool().Return(std::move(step.outgoing.buffer));
  }
}

}  // namespace xla_coll::comm
