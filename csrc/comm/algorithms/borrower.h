// Lets the ranks of a host read each other's inputs where they lie in their heaps, so that each
// byte moves once. In its slot a rank posts an offer, which says where its buffers are, and holds
// copies of the few that are not in its heap.
#pragma once

#include <span>
#include <vector>

#include "comm/algorithms/plan.h"
#include "comm/shm/heap.h"

namespace xla_coll::comm {

// For one thread at a time. Ranks are numbered as in Channel, and so are their `slots` of a round.
class Borrower {
 public:
  using Slots = std::span<std::byte* const>;

  // All ranks come to the same verdict on a round's offers.
  enum class Verdict : uint8_t {
    kDeclined,  // by some rank
    kUnmapped,  // a heap is new, or has grown
    kReadable,
  };

  Borrower(int ranks, int rank) : rank_(rank), lenders_(ranks) {}

  void Offer(const Loan& loan, Buffers buffers, std::byte* slot) const;
  Verdict Judge(Slots slots) const;
  // After kUnmapped. Returns whether this rank can now read all heaps.
  bool MapHeaps(Slots slots);
  // After kReadable. It is valid until this rank posts its next round.
  Cursor Read(const Loan& loan, Slots slots, int lender);

 private:
  struct Lender {
    HeapName name;
    HeapView view;
    std::vector<std::byte*> buffers;
  };

  int rank_;
  std::vector<Lender> lenders_;
};

}  // namespace xla_coll::comm
