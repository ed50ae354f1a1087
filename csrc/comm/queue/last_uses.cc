#include "comm/queue/last_uses.h"

namespace xla_coll::comm {

void LastUses::Add(ByteRange range, uint64_t number) {
  if (range.empty()) return;
  auto next = runs_.upper_bound(range.begin);
  while (next != runs_.end() && next->second.begin < range.end) {
    Run& run = next->second;
    if (run.begin < range.begin) runs_.emplace_hint(next, range.begin, run);
    if (next->first > range.end) {
      run.begin = range.end;
      break;
    }
    next = runs_.erase(next);
  }
  runs_.emplace_hint(next, range.end, Run{range.begin, number});
}

uint64_t LastUses::Find(ByteRange range) const {
  uint64_t last = 0;
  for (auto each = runs_.upper_bound(range.begin);
       each != runs_.end() && range.Intersects({each->second.begin, each->first}); ++each) {
    last = std::max(last, each->second.number);
  }
  return last;
}

}  // namespace xla_coll::comm
