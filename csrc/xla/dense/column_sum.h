// The kernel behind kColumnSumName.
#pragma once

#include <cstdint>

namespace xla_coll::dense {

// Sums the first `columns` columns of a matrix whose rows lie `stride` elements apart. The sums are
// pairwise, in an order that depends on `rows` alone.
void SumColumns(const float* matrix, int64_t rows, int64_t columns, int64_t stride, float* sums);

}  // namespace xla_coll::dense
