#include "comm/hosts/bundler.h"

#include "comm/hosts/fold.h"

namespace xla_coll::comm {
namespace {

constexpr size_t Aligned(size_t bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace

Bundler::Layout::Layout(const Topology& topology, const Pass& pass, std::optional<GroupRank> writer)
    : topology_(topology), pass_(&pass), writer_(writer) {
  for (const Stream& stream : pass.receives) stride_ = std::max(stride_, Aligned(stream.bytes()));
  for (const Stream& stream : pass.sends) {
    stride_ = std::max(stride_, Aligned(stream.bytes()));
    if (pass.reduces) partial_stride_ = std::max(partial_stride_, Aligned(stream.partial_bytes()));
  }
}

bool Bundler::Layout::Fits() const {
  const size_t most = topology_.most();
  const size_t hosts = writer_ && pass_->fanout == Fanout::kAll ? 1 : topology_.hosts();
  const size_t sections = pass_->fanout == Fanout::kEach ? most : 1;
  const size_t section =
      pass_->reduces ? (most > 1 ? partial_stride_ : stride_) : (writer_ ? 1 : most) * stride_;
  return hosts * sections * section <= std::min(tuning::kBundleBytes, tuning::SlotBytes(most));
}

size_t Bundler::Layout::Sections(int target) const {
  if (pass_ == nullptr) return 0;
  if (pass_->fanout == Fanout::kEach) return topology_.RanksOn(target).size();
  return pass_->fanout == Fanout::kAll || topology_.HostOf(pass_->target) == target ? 1 : 0;
}

size_t Bundler::Layout::Writers(int source) const {
  if (!writer_) return topology_.RanksOn(source).size();
  return topology_.HostOf(*writer_) == source ? 1 : 0;
}

size_t Bundler::Layout::SectionBytes(int source) const {
  const size_t writers = Writers(source);
  return pass_ != nullptr && pass_->reduces && writers > 1 ? partial_stride_ : writers * stride_;
}

Bundler::Bundler(const GroupInfo& group, const Topology& topology, Channel& channel,
                 Monitor& monitor, ChannelId id)
    : group_(group),
      topology_(topology),
      channel_(channel),
      pool_(monitor.session()->network().pool()),
      arrived_(topology.hosts()) {
  if (group.leader() == group.rank) router_.emplace(topology, monitor, id);
}

Task<> Bundler::MeetLeaders(const Activity& activity) {
  if (!router_) co_return;
  parcels_.clear();
  co_await router_->Exchange(0, true, parcels_, activity);
  co_await router_->Finish(activity);
}

Task<bool> Bundler::Run(const Layout& layout, Buffers buffers, Check check, const Activity& activity) {
  return router_ ? Lead(*router_, layout, buffers, check, activity)
                 : Follow(layout, buffers, check, activity);
}

Task<bool> Bundler::Follow(const Layout& layout, Buffers buffers, Check check, const Activity& activity) {
  const size_t index = topology_.IndexOf(group_.rank);
  channel_.BeginRound();
  Publish(layout, buffers, channel_.payload(index));
  channel_.header(index).signature = check.signature;
  channel_.header(index).balance = check.balance;
  co_await channel_.PostToLeader(activity);
  if (channel_.header(0).balance != 0) co_return false;

  std::byte* next = channel_.payload(0);
  for (int host = 0; host < topology_.hosts(); ++host) {
    arrived_[host] = std::exchange(next, next + layout.ParcelBytes(host, topology_.here()));
  }
  Read(layout, buffers);
  co_return true;
}

Task<bool> Bundler::Lead(Router& router, const Layout& layout, Buffers buffers, Check check,
                   const Activity& activity) {
  const size_t local = topology_.local().size();
  const int here = topology_.here();
  Buffer own =
      pool_.Take(layout.pass_ == nullptr ? 0 : layout.stride_ * layout.pass_->sends.size());
  Publish(layout, buffers, own.data());

  bool agreed = true;
  if (local > 1) {
    channel_.BeginRound();
    co_await channel_.AwaitFollowers(activity);
  }
  for (size_t index = 1; index < local; ++index) {
    agreed = agreed && channel_.header(index).signature == check.signature;
    check.balance += channel_.header(index).balance;
  }
  parcels_.clear();
  Buffer packed = agreed ? Pack(layout, own.data()) : Buffer();
  if (check.balance != 0) parcels_.push_back({{.source = here, .balance = check.balance}});
  agreed = co_await router.Exchange(check.signature, agreed, parcels_, activity);

  uint64_t balance = 0;
  for (const Parcel& parcel : parcels_) {
    balance += parcel.label.balance;
    if (parcel.label.bytes != 0) arrived_[parcel.label.source] = parcel.data;
  }
  agreed = agreed && balance == 0;
  if (local > 1) {
    std::byte* next = channel_.payload(0);
    for (int host = 0; agreed && host < topology_.hosts(); ++host) {
      next = std::copy_n(arrived_[host], layout.ParcelBytes(host, here), next);
    }
    channel_.header(0).balance = agreed ? 0 : 1;
    channel_.PostToFollowers();
  }
  if (agreed) Read(layout, buffers);
  co_await router.Finish(activity);
  pool_.Return(std::move(packed));
  pool_.Return(std::move(own));
  co_return agreed;
}

void Bundler::Publish(const Layout& layout, Buffers buffers, std::byte* to) const {
  if (layout.pass_ == nullptr) return;
  for (const Stream& stream : layout.pass_->sends) {
    Cursor(stream, buffers).Read(to, stream.bytes());
    to += layout.stride_;
  }
}

Buffer Bundler::Pack(const Layout& layout, std::byte* own) {
  const int here = topology_.here();
  const size_t section_bytes = layout.SectionBytes(here);
  if (section_bytes == 0) return {};
  const Pass& pass = *layout.pass_;
  const bool is_each = pass.fanout == Fanout::kEach;
  if (!is_each) {
    const bool is_all = pass.fanout == Fanout::kAll;
    const int target = is_all ? Parcel::kEveryHost : topology_.HostOf(pass.target);
    // What a lone rank published is a parcel already.
    Buffer packed = topology_.local().size() == 1 ? Buffer() : pool_.Take(section_bytes);
    if (packed.data() != nullptr) PackSection(layout, 0, own, packed.data());
    parcels_.push_back({{here, target, section_bytes}, packed.data() ? packed.data() : own});
    return packed;
  }
  Buffer packed = pool_.Take(section_bytes * group_.size());
  std::byte* next = packed.data();
  for (int host = 0; host < topology_.hosts(); ++host) {
    parcels_.push_back({{here, host, layout.ParcelBytes(here, host)}, next});
    for (const GroupRank reader : topology_.RanksOn(host)) {
      PackSection(layout, reader, own, std::exchange(next, next + section_bytes));
    }
  }
  return packed;
}

void Bundler::PackSection(const Layout& layout, size_t stream, std::byte* own, std::byte* to) {
  const Pass& pass = *layout.pass_;
  operands_.clear();
  for (size_t index = 0; const GroupRank rank : topology_.local()) {
    std::byte* published = index == 0 ? own : channel_.payload(index);
    ++index;
    if (layout.writer_.value_or(rank) != rank) continue;
    operands_.push_back({published + stream * layout.stride_, false});
  }
  if (!pass.reduces || operands_.size() == 1) {
    for (const Operand& each : operands_) to = std::copy_n(each.data, layout.stride_, to);
    return;
  }
  // The streams of a reduction have the same dtypes on all ranks.
  for (const Piece& piece : pass.sends[stream].pieces()) {
    const size_t bytes = piece.run * piece.rows;
    BestKernels().reduce({piece.dtype, pass.reduction, 1, bytes / Info(piece.dtype).size,
                          operands_.data(), operands_.size(), Operand{to, true}});
    for (Operand& each : operands_) each.data += bytes;
    to += PartialBytes(piece.dtype, bytes);
  }
}

void Bundler::Read(const Layout& layout, Buffers buffers) {
  if (layout.stride_ == 0) return;
  const Pass& pass = *layout.pass_;
  const size_t section = pass.fanout == Fanout::kEach ? topology_.IndexOf(group_.rank) : 0;
  const auto from = [&](int host) { return arrived_[host] + section * layout.SectionBytes(host); };
  if (pass.reduces) {
    Cursor result(pass.receives[0], buffers);
    if (result.left() == 0) return;
    operands_.clear();
    for (int host = 0; host < topology_.hosts(); ++host) {
      operands_.push_back(Partial(from(host), layout.Writers(host)));
    }
    return Fold(pass.reduction, group_.size(), operands_, result, result.left());
  }
  for (GroupRank writer = 0; writer < group_.size(); ++writer) {
    const Stream& stream = pass.receives[writer];
    if (stream.bytes() == 0) continue;
    const size_t place = layout.writer_ ? 0 : topology_.IndexOf(writer);
    Cursor(stream, buffers)
        .Write(from(topology_.HostOf(writer)) + place * layout.stride_, stream.bytes());
  }
}

}  // namespace xla_coll::comm
