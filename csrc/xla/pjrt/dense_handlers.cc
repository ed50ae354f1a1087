#include "xla/pjrt/dense_handlers.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "xla/dense/column_sum.h"
#include "xla/dense/tiles.h"
#include "xla/ffi/api/ffi.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
[[gnu::weak]] void sgemm_(const char* transpose_a, const char* transpose_b, const int* m,
                          const int* n, const int* k, const float* alpha, const float* a,
                          const int* lda, const float* b, const int* ldb, const float* beta,
                          float* c, const int* ldc);
[[gnu::weak]] int MKL_Set_Num_Threads_Local(int threads);
}
// NOLINTEND(readability-identifier-naming)

namespace xla_coll::pjrt {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::Buffer<ffi::F32>;

// A row-major stack of matrices, whose rows and columns are counted after any transposing.
struct Stack {
  Stack(const Buffer& buffer, bool transposed)
      : data(buffer.typed_data()),
        height(static_cast<int>(*(buffer.dimensions().end() - 2))),
        width(static_cast<int>(buffer.dimensions().back())),
        is_transposed(transposed) {}

  int columns() const { return is_transposed ? height : width; }
  const char* flag() const { return is_transposed ? "T" : "N"; }

  float* At(int64_t matrix, int64_t row, int64_t column) const {
    if (is_transposed) std::swap(row, column);
    return data + (((matrix * height) + row) * width) + column;
  }

  float* data;
  int height;  // as stored
  int width;
  bool is_transposed;
};

void Multiply(const Stack& lhs, const Stack& rhs, const Stack& result, const dense::Tile& tile) {
  const auto rows = static_cast<int>(tile.rows.size);
  const auto columns = static_cast<int>(tile.columns.size);
  const int depth = lhs.columns();
  constexpr float kOne = 1;
  constexpr float kZero = 0;
  // XLA may run this on the program's own thread, whose setting must survive.
  const int threads = MKL_Set_Num_Threads_Local(1);
  for (int64_t i = tile.matrices.start; i < tile.matrices.start + tile.matrices.size; ++i) {
    // A BLAS is column-major, and so sees every matrix transposed.
    sgemm_(rhs.flag(), lhs.flag(), &columns, &rows, &depth, &kOne, rhs.At(i, 0, tile.columns.start),
           &rhs.width, lhs.At(i, tile.rows.start, 0), &lhs.width, &kZero,
           result.At(i, tile.rows.start, tile.columns.start), &result.width);
  }
  MKL_Set_Num_Threads_Local(threads);
}

// XLA's pool has a thread for each of its devices, also where those are more than the cores.
int64_t UsefulThreads(const ffi::ThreadPool& pool) {
  static const int64_t cores = [] {
    cpu_set_t allowed;
    return sched_getaffinity(getpid(), sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                       : CPU_SETSIZE;
  }();
  return std::min(pool.num_threads(), cores);
}

template <typename Kernel>
ffi::Future RunTiles(ffi::ThreadPool& pool, const dense::Tile& whole, int64_t cost,
                     const Kernel& kernel) {
  const std::vector<dense::Tile> tiles = dense::Cut(whole, cost, UsefulThreads(pool));
  ffi::CountDownPromise pending(std::ssize(tiles));
  ffi::Future future(pending);
  const auto task = [&](const dense::Tile& tile) {
    return [=]() mutable {
      kernel(tile);
      pending.CountDown();
    };
  };
  for (size_t i = 1; i < tiles.size(); ++i) pool.Schedule(task(tiles[i]));
  task(tiles.front())();
  return future;
}

ffi::Future Matmul(ffi::ThreadPool pool, Buffer left, Buffer right, ffi::Result<Buffer> out,
                   bool transpose_lhs, bool transpose_rhs) {
  const Stack lhs(left, transpose_lhs);
  const Stack rhs(right, transpose_rhs);
  const Stack result(*out, false);
  const auto matrices = static_cast<int64_t>(out->element_count()) / result.height / result.width;
  return RunTiles(pool, {{0, matrices}, {0, result.height}, {0, result.width}}, lhs.columns(),
                  [=](const dense::Tile& tile) { Multiply(lhs, rhs, result, tile); });
}

ffi::Future ColumnSum(ffi::ThreadPool pool, Buffer terms, ffi::Result<Buffer> out, int64_t rows,
                      int64_t columns) {
  constexpr int64_t kCostOfATerm = 8;  // which comes from memory
  const auto matrices = static_cast<int64_t>(out->element_count()) / columns;
  const auto kernel = [=, from = terms.typed_data(),
                       to = out->typed_data()](const dense::Tile& tile) {
    for (int64_t i = tile.matrices.start; i < tile.matrices.start + tile.matrices.size; ++i) {
      dense::SumColumns(from + (i * rows * columns) + tile.columns.start, rows, tile.columns.size,
                        columns, to + (i * columns) + tile.columns.start);
    }
  };
  return RunTiles(pool, {{0, matrices}, {0, 1}, {0, columns}}, rows * kCostOfATerm, kernel);
}

}  // namespace

bool HasBlas() { return sgemm_ != nullptr && MKL_Set_Num_Threads_Local != nullptr; }

XLA_FFI_Error* HandleMatmul(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .Arg<Buffer>()
                                   .Arg<Buffer>()
                                   .Ret<Buffer>()
                                   .Attr<bool>("transpose_lhs")
                                   .Attr<bool>("transpose_rhs")
                                   .To(Matmul)
                                   .release();
  return handler->Call(frame);
}

XLA_FFI_Error* HandleColumnSum(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .Arg<Buffer>()
                                   .Ret<Buffer>()
                                   .Attr<int64_t>("rows")
                                   .Attr<int64_t>("columns")
                                   .To(ColumnSum)
                                   .release();
  return handler->Call(frame);
}

}  // namespace xla_coll::pjrt
