#include "comm/algorithms/borrower.h"

#include <algorithm>

#include "comm/shm/segment.h"

namespace xla_coll::comm {
namespace {

// An offer starts in the header's cache line: the name of a heap, which is empty to decline, and a
// place for each buffer. That is an offset in the heap, or with this bit one in the slot.
constexpr uint64_t kInSlot = uint64_t{1} << 63;
constexpr size_t kNameOffset = offsetof(SlotHeader, inline_payload);
constexpr size_t kPlacesOffset = kNameOffset + sizeof(HeapName);

HeapName& NameIn(std::byte* slot) { return *reinterpret_cast<HeapName*>(slot + kNameOffset); }
uint64_t* PlacesIn(std::byte* slot) { return reinterpret_cast<uint64_t*>(slot + kPlacesOffset); }

constexpr size_t WholeLines(size_t bytes) {
  return (bytes + tuning::kCacheLine - 1) / tuning::kCacheLine * tuning::kCacheLine;
}

}  // namespace

void Borrower::Offer(const Loan& loan, Buffers buffers, std::byte* slot) const {
  NameIn(slot) = {};
  const size_t count = loan.sizes.size();
  const size_t room = tuning::SlotBytes(lenders_.size());
  const size_t first_copy = WholeLines(kPlacesOffset + count * sizeof(uint64_t));
  if (first_copy > room) return;
  const Buffers lent = buffers.subspan(loan.first_buffer, count);
  const Buffers results = buffers.subspan(loan.first_buffer + count);
  uint64_t* places = PlacesIn(slot);
  const HeapName name = Heap::Get().Locate(lent, places);

  size_t total = 0;
  size_t end = first_copy;
  for (size_t i = 0; i < count; ++i) {
    if (loan.sizes[i] != 0 && i < results.size() && results[i] == lent[i]) return;  // in place
    total += loan.sizes[i];
    if (places[i] != Heap::kElsewhere) continue;
    places[i] = kInSlot | end;
    end += WholeLines(loan.sizes[i]);
  }
  if (end > room || end - first_copy > total / 2) return;
  for (size_t i = 0; i < count && end != first_copy; ++i) {
    if (places[i] >= kInSlot) std::copy_n(lent[i], loan.sizes[i], slot + (places[i] - kInSlot));
  }
  NameIn(slot) = name;
}

bool Borrower::AllOffer(Slots slots) {
  return std::ranges::all_of(slots, [](std::byte* slot) { return NameIn(slot).bytes != 0; });
}

bool Borrower::HoldHeaps(Slots slots) {
  for (int rank = 0; rank < std::ssize(slots); ++rank) {
    if (rank == rank_) continue;
    lenders_[rank].heap = PeerHeaps::Get().Find(NameIn(slots[rank]));
    if (!lenders_[rank].heap) return false;
  }
  return true;
}

void Borrower::Release() {
  for (Lender& lender : lenders_) lender.heap = nullptr;
}

Cursor Borrower::Read(const Loan& loan, Slots slots, int lender) {
  std::byte* heap = lenders_[lender].heap.get();
  std::vector<std::byte*>& buffers = lenders_[lender].buffers;
  buffers.resize(loan.first_buffer + loan.sizes.size());
  const uint64_t* places = PlacesIn(slots[lender]);
  for (size_t i = 0; i < loan.sizes.size(); ++i) {
    buffers[loan.first_buffer + i] =
        places[i] >= kInSlot ? slots[lender] + (places[i] - kInSlot) : heap + places[i];
  }
  return {loan.streams[loan.streams.size() == 1 ? 0 : lender], buffers};
}

}  // namespace xla_coll::comm
