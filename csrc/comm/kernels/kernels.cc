// Compiled twice: for any x86-64, and for AVX2 with F16C. It calls no inline function of another
// header, since the linker could pick the AVX2 copy of one for everybody.
#include "comm/kernels/kernels.h"

#include <immintrin.h>

#include <cstring>
#include <type_traits>

#include "comm/kernels/half.h"

namespace xla_coll::comm {
namespace {

// Several sources are combined block by block, so that the running result stays in the L1 cache.
constexpr size_t kBlockBytes = 4096;

template <typename T>
struct Complex {
  T real, imag;
  Complex operator+(Complex other) const { return {real + other.real, imag + other.imag}; }
  Complex operator*(Complex other) const {
    return {real * other.real - imag * other.imag, real * other.imag + imag * other.real};
  }
};

// Integers wrap around, which only unsigned arithmetic promises.
template <typename T>
auto Wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>(value);
  } else {
    return value;
  }
}

// These take scalars and vectors alike. As in PyTorch, min and max pass NaN on.
constexpr auto kSum = []<typename T>(T a, T b) { return T(Wrapping(a) + Wrapping(b)); };
constexpr auto kProduct = []<typename T>(T a, T b) { return T(Wrapping(a) * Wrapping(b)); };
// NOLINTBEGIN(misc-redundant-expression)
constexpr auto kMin = []<typename T>(T a, T b) -> T { return ((a < b) | (a != a)) ? a : b; };
constexpr auto kMax = []<typename T>(T a, T b) -> T { return ((a > b) | (a != a)) ? a : b; };
// NOLINTEND(misc-redundant-expression)
constexpr auto kAnd = []<typename T>(T a, T b) { return T(a & b); };
constexpr auto kOr = []<typename T>(T a, T b) { return T(a | b); };
constexpr auto kXor = []<typename T>(T a, T b) { return T(a ^ b); };

template <typename T>
T Divide(T value, int divisor) {
  if constexpr (std::is_class_v<T>) {
    return {Divide(value.real, divisor), Divide(value.imag, divisor)};
  } else {
    using Quotient = std::common_type_t<T, int>;
    return static_cast<T>(value / static_cast<Quotient>(divisor));
  }
}

template <typename T>
T* At(const Operand& operand, size_t index) {
  return reinterpret_cast<T*>(operand.data) + index;
}

template <typename T, typename Op>
void ReducePlain(const ReduceArgs& args, Op op) {
  constexpr size_t kBlock = kBlockBytes / sizeof(T);
  T running[kBlock];
  for (size_t start = 0; start < args.count; start += kBlock) {
    const size_t count = args.count - start < kBlock ? args.count - start : kBlock;
    T* result = At<T>(args.result, start);
    const T* left = At<T>(args.sources[0], start);
    if (args.source_count == 1) std::memmove(result, left, count * sizeof(T));
    for (size_t source = 1; source < args.source_count; ++source) {
      const T* right = At<T>(args.sources[source], start);
      T* out = source + 1 == args.source_count ? result : running;
#pragma omp simd
      for (size_t i = 0; i < count; ++i) out[i] = op(left[i], right[i]);
      left = out;
    }
    if (args.divisor == 1) continue;
    const int divisor = args.divisor;
    for (size_t i = 0; i < count; ++i) result[i] = Divide(result[i], divisor);
  }
}

// Handles the leading multiple of 16 elements, and returns their number.
template <typename Half, typename Op>
size_t ReduceHalfVectors([[maybe_unused]] const ReduceArgs args, [[maybe_unused]] Op op) {
  size_t done = 0;
#ifdef __AVX2__
  bool any_is_wide = args.result.wide;
  for (size_t source = 0; source < args.source_count; ++source) {
    any_is_wide = any_is_wide || args.sources[source].wide;
  }
  const auto reduce = [&](const auto& sources, const auto source_count, const auto divisor,
                          const auto may_be_wide) {
    const auto load = [&](const Operand& source, size_t index, __m256& low, __m256& high) {
      if (may_be_wide && source.wide) {
        low = _mm256_loadu_ps(At<float>(source, index));
        high = _mm256_loadu_ps(At<float>(source, index + 8));
        return Half::Reorder(low, high);
      }
      Half::Load(At<uint16_t>(source, index), low, high);
    };
    const Operand result = args.result;
    const size_t count = args.count / 16 * 16;
    for (size_t i = 0; i < count; i += 16) {
      __m256 low;
      __m256 high;
      load(sources[0], i, low, high);
      for (size_t source = 1; source < source_count; ++source) {
        __m256 next_low;
        __m256 next_high;
        load(sources[source], i, next_low, next_high);
        low = op(low, next_low);
        high = op(high, next_high);
      }
      if (divisor != 1) {
        low /= static_cast<float>(divisor);
        high /= static_cast<float>(divisor);
      }
      if (may_be_wide && result.wide) {
        Half::Reorder(low, high);
        _mm256_storeu_ps(At<float>(result, i), low);
        _mm256_storeu_ps(At<float>(result, i + 8), high);
      } else {
        Half::Store(At<uint16_t>(result, i), low, high);
      }
    }
    return count;
  };
  if (any_is_wide) {
    done = reduce(args.sources, args.source_count, args.divisor, std::true_type());
  } else if (args.source_count == 2 && args.divisor == 1) {
    // With constants, and pointers that no store can alias, the loop has no loads but the data's.
    const Operand pair[] = {args.sources[0], args.sources[1]};
    done = reduce(pair, std::integral_constant<size_t, 2>(), std::integral_constant<int, 1>(),
                  std::false_type());
  } else {
    done = reduce(args.sources, args.source_count, args.divisor, std::false_type());
  }
#endif
  return done;
}

template <typename Half, typename Op>
void ReduceHalf(const ReduceArgs& args, Op op) {
  const auto load = [](const Operand& operand, size_t i) {
    return operand.wide ? *At<float>(operand, i) : Half::Widen(*At<uint16_t>(operand, i));
  };
  for (size_t i = ReduceHalfVectors<Half>(args, op); i < args.count; ++i) {
    float value = load(args.sources[0], i);
    for (size_t source = 1; source < args.source_count; ++source) {
      value = op(value, load(args.sources[source], i));
    }
    if (args.divisor != 1) value = Divide(value, args.divisor);
    if (args.result.wide) {
      *At<float>(args.result, i) = value;
    } else {
      *At<uint16_t>(args.result, i) = Half::Narrow(value);
    }
  }
}

template <typename T>
void ReduceAs(const ReduceArgs& args) {
  constexpr bool kIsHalf = std::is_empty_v<T>;
  const auto run = [&](auto op) {
    if constexpr (kIsHalf) {
      ReduceHalf<T>(args, op);
    } else {
      ReducePlain<T>(args, op);
    }
  };
  const Reduction reduction = args.reduction;
  if (reduction == Reduction::kSum || reduction == Reduction::kAvg) run(kSum);
  if (reduction == Reduction::kProduct) run(kProduct);
  if constexpr (kIsHalf || std::is_arithmetic_v<T>) {
    if (reduction == Reduction::kMin) run(kMin);
    if (reduction == Reduction::kMax) run(kMax);
  }
  if constexpr (std::is_integral_v<T>) {
    if (reduction == Reduction::kBand) run(kAnd);
    if (reduction == Reduction::kBor) run(kOr);
    if (reduction == Reduction::kBxor) run(kXor);
  }
}

// On 0 and 1, every reduction but the sum already is the logical one.
void ReduceBool(const ReduceArgs& args) {
  ReduceArgs logical = args;
  if (args.reduction == Reduction::kSum) logical.reduction = Reduction::kBor;
  ReduceAs<uint8_t>(logical);
}

void Reduce(const ReduceArgs& args) {
  // In the order of DType. The float8 types that follow have no arithmetic.
  static constexpr void (*kByDType[])(const ReduceArgs&) = {
      ReduceBool,         ReduceAs<int8_t>,         ReduceAs<int16_t>,        ReduceAs<int32_t>,
      ReduceAs<int64_t>,  ReduceAs<uint8_t>,        ReduceAs<uint16_t>,       ReduceAs<uint32_t>,
      ReduceAs<uint64_t>, ReduceAs<Float16>,        ReduceAs<BFloat16>,       ReduceAs<float>,
      ReduceAs<double>,   ReduceAs<Complex<float>>, ReduceAs<Complex<double>>};

  // A thread may flush subnormals to zero, as XLA's do, round in another direction, or trap.
  constexpr unsigned kIeeeMode = _MM_MASK_MASK | _MM_ROUND_NEAREST;
  const unsigned callers = _mm_getcsr();
  const bool differs = (callers & ~_MM_EXCEPT_MASK) != kIeeeMode;
  if (differs) _mm_setcsr(kIeeeMode);
  kByDType[static_cast<size_t>(args.dtype)](args);
  if (differs) _mm_setcsr(callers);
}

void StreamLine(std::byte* to, const std::byte* from) {
#ifdef __AVX2__
  for (int i = 0; i < 2; ++i) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + i,
                        _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from) + i));
  }
#else
  for (int i = 0; i < 4; ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                     _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from) + i));
  }
#endif
}

void StreamingCopy(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr size_t kLine = 64;
  size_t done = -reinterpret_cast<uintptr_t>(to) % kLine;
  if (done > bytes) done = bytes;
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) StreamLine(to + done, from + done);
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

const Kernels XLA_COLL_KERNELS = {Reduce, StreamingCopy};

}  // namespace xla_coll::comm
