// Runs small passes across hosts, and the mismatch check of all calls. Each rank posts what it
// sends in its slot. The leader packs a parcel for each host, reduced if the pass reduces, has the
// router exchange them, and posts those that came in its own slot, where the others read them.
#pragma once

#include <optional>
#include <vector>

#include "comm/algorithms/channel.h"
#include "comm/hosts/router.h"

namespace xla_coll::comm {

// For one thread at a time.
class Bundler {
 public:
  // What ranks compare.
  struct Check {
    uint64_t signature = 0;
    uint64_t balance = 0;
  };

  // Where the bytes of a pass lie in slots and parcels. All ranks work out the same, so the pass
  // must be one whose longest stream they all know.
  class Layout {
   public:
    // Of a pass that moves nothing.
    explicit Layout(const Topology& topology) : topology_(topology) {}
    // With `writer`, only that rank sends anything.
    Layout(const Topology& topology, const Pass& pass, std::optional<GroupRank> writer);

    bool Fits() const;

   private:
    friend class Bundler;

    // A parcel has a section for each of its readers, or one for them all. A section holds a
    // partial result, or else a stream of each writer.
    size_t Sections(int target) const;
    size_t Writers(int source) const;
    size_t SectionBytes(int source) const;
    size_t ParcelBytes(int source, int target) const {
      return Sections(target) * SectionBytes(source);
    }

    const Topology& topology_;
    const Pass* pass_ = nullptr;
    std::optional<GroupRank> writer_;
    size_t stride_ = 0;          // room for a stream
    size_t partial_stride_ = 0;  // and for its partial result
  };

  Bundler(const GroupInfo& group, const Topology& topology, Channel& channel, Monitor& monitor,
          ChannelId id);

  // Returns false on all ranks, with nothing written, if their checks do not fit together.
  Task<bool> Run(const Layout& layout, Buffers buffers, Check check, const Activity& activity);

  // On a leader, waits for all other leaders. It touches no slot.
  Task<> MeetLeaders(const Activity& activity);

 private:
  Task<bool> Lead(Router& router, const Layout& layout, Buffers buffers, Check check,
            const Activity& activity);
  Task<bool> Follow(const Layout& layout, Buffers buffers, Check check, const Activity& activity);
  void Publish(const Layout& layout, Buffers buffers, std::byte* to) const;
  // `own` is what the leader published. Returns the memory of the parcels.
  Buffer Pack(const Layout& layout, std::byte* own);
  void PackSection(const Layout& layout, size_t stream, std::byte* own, std::byte* to);
  void Read(const Layout& layout, Buffers buffers);

  const GroupInfo& group_;
  const Topology& topology_;
  Channel& channel_;
  BufferPool& pool_;
  std::optional<Router> router_;  // on a leader

  std::vector<Parcel> parcels_;
  std::vector<std::byte*> arrived_;  // the parcel from each host
  std::vector<Operand> operands_;
};

}  // namespace xla_coll::comm
