#include "comm/queue/last_uses.h"

#include <gtest/gtest.h>

#include <random>

namespace xla_coll::test {
namespace {

TEST(LastUses, AgreesWithATableOfAllBytes) {
  std::mt19937 random(1);
  std::vector<uint64_t> table(64);
  const auto any_range = [&] {
    const uintptr_t begin = random() % table.size();
    return ByteRange{begin, std::min(begin + random() % 20, table.size())};
  };
  comm::LastUses uses;
  for (uint64_t number = 1; number < 2000; ++number) {
    const ByteRange used = any_range();
    uses.Add(used, number);
    std::fill(table.begin() + used.begin, table.begin() + used.end, number);
    const ByteRange asked = any_range();
    uint64_t last = 0;
    for (uintptr_t byte = asked.begin; byte < asked.end; ++byte) last = std::max(last, table[byte]);
    ASSERT_EQ(uses.Find(asked), last) << number;
  }
}

}  // namespace
}  // namespace xla_coll::test
