// Conversions between float32 and the half types, for kernels.cc only. They have internal linkage
// because that file is compiled once for each instruction set.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace xla_coll::comm {
namespace {

inline float AsFloat(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t AsBits(float value) { return __builtin_bit_cast(uint32_t, value); }

// Rounding is to nearest even. It needs no case for NaN: one that arithmetic on bfloat16 values
// produces has zeros in its low half, so nothing carries.
struct BFloat16 {
  static float Widen(uint16_t half) { return AsFloat(uint32_t{half} << 16); }
  static uint16_t Narrow(float value) {
    const uint32_t bits = AsBits(value);
    return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
  }

#ifdef __AVX2__
  // Unpacking shuffles the 16 elements, and packing undoes that. Swapping the inner quarters
  // converts between that order and the one in memory.
  static void Reorder(__m256& low, __m256& high) {
    const __m256 first = _mm256_permute2f128_ps(low, high, 0x20);
    high = _mm256_permute2f128_ps(low, high, 0x31);
    low = first;
  }
  static void Load(const uint16_t* from, __m256& low, __m256& high) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from));
    low = _mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), halves));
    high = _mm256_castsi256_ps(_mm256_unpackhi_epi16(_mm256_setzero_si256(), halves));
  }
  static void Store(uint16_t* to, __m256 low, __m256 high) {
    const auto round = [](__m256 values) {
      using Words = uint32_t __attribute__((vector_size(32)));
      const auto bits = __builtin_bit_cast(Words, values);
      return __builtin_bit_cast(__m256i, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
    };
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(to),
                        _mm256_packus_epi32(round(low), round(high)));
  }
#endif
};

struct Float16 {
#ifdef __AVX2__
  static void Reorder(__m256& /*low*/, __m256& /*high*/) {}
  static float Widen(uint16_t half) { return _cvtsh_ss(half); }
  static uint16_t Narrow(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
  // Each half goes to and from memory by itself, which spares the shuffles between lanes.
  static void Load(const uint16_t* from, __m256& low, __m256& high) {
    const auto* halves = reinterpret_cast<const __m128i_u*>(from);
    low = _mm256_cvtph_ps(_mm_loadu_si128(halves));
    high = _mm256_cvtph_ps(_mm_loadu_si128(halves + 1));
  }
  static void Store(uint16_t* to, __m256 low, __m256 high) {
    auto* halves = reinterpret_cast<__m128i_u*>(to);
    _mm_storeu_si128(halves, _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static float Widen(uint16_t half) {
    const uint32_t sign = (half & 0x8000U) << 16;
    const uint32_t magnitude = half & 0x7FFFU;
    if (magnitude >= 0x7C00) return AsFloat(sign | 0x7F800000 | magnitude << 13);
    if (magnitude < 0x400) return AsFloat(sign | AsBits(static_cast<float>(magnitude) * 0x1p-24F));
    return AsFloat(sign | ((magnitude << 13) + kRebias));
  }
  static uint16_t Narrow(float value) {
    const uint32_t sign = (AsBits(value) >> 16) & 0x8000;
    const uint32_t bits = AsBits(value) & 0x7FFFFFFF;
    uint32_t half = (bits - kRebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
    if (bits > 0x7F800000) {
      half = 0x7E00 | ((bits >> 13) & 0x3FF);
    } else if (bits >= AsBits(0x1p16F)) {
      half = 0x7C00;
    } else if (bits < AsBits(0x1p-14F)) {
      // Near 0.5, float32 has the spacing of float16's subnormals, so this addition rounds.
      half = AsBits(AsFloat(bits) + 0.5F) - AsBits(0.5F);
    }
    return static_cast<uint16_t>(sign | half);
  }
  static constexpr uint32_t kRebias = (127 - 15) << 23;
#endif
};

}  // namespace
}  // namespace xla_coll::comm
