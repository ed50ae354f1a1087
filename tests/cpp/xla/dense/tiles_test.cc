#include "xla/dense/tiles.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace xla_coll::dense {
namespace {

int64_t Elements(const Tile& tile) {
  return tile.matrices.size * tile.rows.size * tile.columns.size;
}

Interval Common(Interval a, Interval b) {
  const int64_t start = std::max(a.start, b.start);
  return {start, std::max<int64_t>(0, std::min(a.start + a.size, b.start + b.size) - start)};
}

int64_t CommonElements(const Tile& a, const Tile& b) {
  return Elements(
      {Common(a.matrices, b.matrices), Common(a.rows, b.rows), Common(a.columns, b.columns)});
}

TEST(Tiles, CoverTheResultOnceWithNearlyEqualWork) {
  std::mt19937 random(1);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int trial = 0; trial < 300; ++trial) {
    const Tile whole{{0, between(1, 40)}, {0, between(256, 3000)}, {0, between(256, 3000)}};
    const int threads = between(1, 48);
    const std::vector<Tile> tiles = Cut(whole, 4096, threads);
    ASSERT_EQ(std::ssize(tiles), threads);
    int64_t covered = 0;
    for (size_t i = 0; i < tiles.size(); ++i) {
      covered += CommonElements(tiles[i], whole);
      ASSERT_EQ(CommonElements(tiles[i], whole), Elements(tiles[i]));
      ASSERT_LT(Elements(tiles[i]) * threads, Elements(whole) * 5 / 4);
      for (size_t j = 0; j < i; ++j) ASSERT_EQ(CommonElements(tiles[i], tiles[j]), 0);
    }
    ASSERT_EQ(covered, Elements(whole));
  }
}

TEST(Tiles, ASmallProductOrAMissingPoolGivesOne) {
  EXPECT_EQ(Cut({{0, 1}, {0, 128}, {0, 128}}, 128, 64).size(), 1);
  EXPECT_EQ(Cut({{0, 1}, {0, 4096}, {0, 4096}}, 4096, 0).size(), 1);
}

}  // namespace
}  // namespace xla_coll::dense
