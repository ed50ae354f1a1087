#include "xla/dense/column_sum.h"

#include <algorithm>
#include <array>

namespace xla_coll::dense {
namespace {

constexpr int64_t kBandColumns = 1024;  // a page of each row
constexpr int64_t kRowsInTurn = 32;

void Add(const float* __restrict terms, int64_t count, float* __restrict sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

void SumBand(const float* matrix, int64_t rows, int64_t columns, int64_t stride, float* sums) {
  if (rows <= kRowsInTurn) {
    std::fill_n(sums, columns, 0.0F);
    for (int64_t row = 0; row < rows; ++row) Add(matrix + (row * stride), columns, sums);
    return;
  }
  const int64_t half = rows / 2;
  std::array<float, kBandColumns> lower;  // NOLINT(*-member-init): SumBand fills it
  SumBand(matrix, half, columns, stride, sums);
  SumBand(matrix + (half * stride), rows - half, columns, stride, lower.data());
  Add(lower.data(), columns, sums);
}

}  // namespace

void SumColumns(const float* matrix, int64_t rows, int64_t columns, int64_t stride, float* sums) {
  for (int64_t first = 0; first < columns; first += kBandColumns) {
    SumBand(matrix + first, rows, std::min(kBandColumns, columns - first), stride, sums + first);
  }
}

}  // namespace xla_coll::dense
