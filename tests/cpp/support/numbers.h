// Numbers in every dtype, worked out from the definitions and not with the kernels' bit tricks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/dtype.h"

namespace xla_coll::test {

using Bytes = std::vector<std::byte>;

// A small generator whose numbers are the same with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Next();
  int Below(int64_t limit) { return static_cast<int>(Next() % limit); }
  Bytes Noise(size_t bytes);

 private:
  uint64_t state_;
};

// For float16 and bfloat16. Narrowing rounds to nearest even.
double HalfToDouble(DType dtype, uint16_t bits);
uint16_t DoubleToHalf(DType dtype, double value);

// Integers are rounded toward zero and wrap around. A complex element takes two values.
Bytes Encode(DType dtype, const std::vector<double>& values);

// Makes all NaNs equal, since which one an operation passes on is the compiler's choice.
Bytes WithCanonicalNans(DType dtype, Bytes data);

}  // namespace xla_coll::test
