#include "support/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace xla_coll::test {
namespace {

struct HalfFormat {
  explicit HalfFormat(DType dtype)
      : fraction_bits(dtype == DType::kF16 ? 10 : 7),
        bias(dtype == DType::kF16 ? 15 : 127),
        infinity((2 * bias + 1) << fraction_bits) {}

  int fraction_bits;
  int bias;
  int infinity;
};

size_t ComponentBytes(DType dtype) { return Info(Info(dtype).bits).size; }

uint64_t ToBits(DType dtype, double value) {
  const Category category = Info(dtype).category;
  if (category == Category::kBool) return value != 0 ? 1 : 0;
  if (category == Category::kInteger) return static_cast<int64_t>(value);
  if (category == Category::kHalf) return DoubleToHalf(dtype, value);
  if (ComponentBytes(dtype) == 4) return std::bit_cast<uint32_t>(static_cast<float>(value));
  return std::bit_cast<uint64_t>(value);
}

}  // namespace

uint64_t Random::Next() {
  uint64_t mixed = state_ += 0x9E3779B97F4A7C15U;
  mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9U;
  mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EBU;
  return mixed ^ mixed >> 31;
}

Bytes Random::Noise(size_t bytes) {
  std::vector<uint64_t> words(bytes / sizeof(uint64_t) + 1);
  for (uint64_t& word : words) word = Next();
  const auto* first = reinterpret_cast<const std::byte*>(words.data());
  return {first, first + bytes};
}

double HalfToDouble(DType dtype, uint16_t bits) {
  const HalfFormat format(dtype);
  const int magnitude = bits & 0x7FFF;
  const double sign = bits == magnitude ? 1 : -1;
  if (magnitude >= format.infinity) return magnitude == format.infinity ? sign * HUGE_VAL : NAN;
  const int exponent = std::max(magnitude >> format.fraction_bits, 1);
  const int significand = magnitude - ((exponent - 1) << format.fraction_bits);
  return sign * std::ldexp(significand, exponent - format.bias - format.fraction_bits);
}

uint16_t DoubleToHalf(DType dtype, double value) {
  const HalfFormat format(dtype);
  if (std::isnan(value)) return 0x7FFF;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | format.infinity;
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const auto significand = static_cast<int>(
      std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent)));
  const int magnitude = ((exponent + format.bias - 1) << format.fraction_bits) + significand;
  return sign | std::min(magnitude, format.infinity);
}

Bytes Encode(DType dtype, const std::vector<double>& values) {
  const size_t size = ComponentBytes(dtype);
  Bytes data(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = ToBits(dtype, values[i]);
    std::memcpy(&data[i * size], &bits, size);
  }
  return data;
}

Bytes WithCanonicalNans(DType dtype, Bytes data) {
  if (Info(dtype).category < Category::kHalf) return data;
  const size_t size = ComponentBytes(dtype);
  const uint64_t infinity = ToBits(dtype, HUGE_VAL);
  const uint64_t sign = ToBits(dtype, -0.0);
  for (size_t offset = 0; offset < data.size(); offset += size) {
    uint64_t bits = 0;
    std::memcpy(&bits, &data[offset], size);
    if ((bits & ~sign) > infinity) std::memset(&data[offset], 0xFF, size);
  }
  return data;
}

}  // namespace xla_coll::test
