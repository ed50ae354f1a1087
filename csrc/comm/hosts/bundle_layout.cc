#include "comm/hosts/bundle_layout.h"

namespace xla_coll::comm {
namespace {

constexpr size_t Aligned(size_t bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace

BundleLayout::BundleLayout(const Topology& topology, const Pass& pass,
                           std::optional<GroupRank> writer)
    : topology_(topology), pass_(&pass), writer_(writer) {
  for (const Stream& stream : pass.receives) stride_ = std::max(stride_, Aligned(stream.bytes()));
  for (const Stream& stream : pass.sends) {
    stride_ = std::max(stride_, Aligned(stream.bytes()));
    if (pass.reduces) partial_stride_ = std::max(partial_stride_, Aligned(stream.partial_bytes()));
  }
  const size_t most = topology.most();
  const size_t hosts = writer && pass.fanout == Fanout::kAll ? 1 : topology.hosts();
  const size_t sections = pass.fanout == Fanout::kEach ? most : 1;
  const size_t section =
      pass.reduces ? (most > 1 ? partial_stride_ : stride_) : (writer ? 1 : most) * stride_;
  most_bytes_ = hosts * sections * section;
}

size_t BundleLayout::Sections(int target) const {
  if (pass_ == nullptr) return 0;
  if (pass_->fanout == Fanout::kEach) return topology_.RanksOn(target).size();
  return pass_->fanout == Fanout::kAll || topology_.HostOf(pass_->target) == target ? 1 : 0;
}

size_t BundleLayout::Writers(int source) const {
  if (!writer_) return topology_.RanksOn(source).size();
  return topology_.HostOf(*writer_) == source ? 1 : 0;
}

size_t BundleLayout::SectionBytes(int source) const {
  const size_t writers = Writers(source);
  return pass_ != nullptr && pass_->reduces && writers > 1 ? partial_stride_ : writers * stride_;
}

}  // namespace xla_coll::comm
