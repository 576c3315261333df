// Conversions of 16-bit floats, on bits alone so that the float mode cannot affect them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace tenon::cpu {

struct FloatFormat {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] constexpr int sign_position() const { return exponent_bits + fraction_bits; }
  [[nodiscard]] constexpr uint64_t implicit_one() const { return uint64_t{1} << fraction_bits; }
  [[nodiscard]] constexpr uint64_t infinity() const {
    return ((uint64_t{1} << exponent_bits) - 1) << fraction_bits;
  }
};

inline constexpr FloatFormat kHalf{5, 10};
inline constexpr FloatFormat kBfloat{8, 7};
inline constexpr FloatFormat kSingle{8, 23};
inline constexpr FloatFormat kDouble{11, 52};

// Rounds to nearest, ties to even. A NaN becomes quiet, and keeps the top of its payload.
template <FloatFormat From, FloatFormat To>
constexpr uint64_t ConvertFloat(uint64_t bits) {
  const uint64_t sign = ((bits >> From.sign_position()) & 1) << To.sign_position();
  const uint64_t magnitude = bits & ((uint64_t{1} << From.sign_position()) - 1);
  const uint64_t fraction = magnitude & (From.implicit_one() - 1);
  if (magnitude == 0) return sign;
  if (magnitude == From.infinity()) return sign | To.infinity();
  if (magnitude > From.infinity()) {
    const uint64_t payload = fraction << (64 - From.fraction_bits) >> (64 - To.fraction_bits);
    return sign | To.infinity() | (To.implicit_one() >> 1) | payload;
  }

  // Bring the leading one to bit 61, which leaves room to round.
  const int field = static_cast<int>(magnitude >> From.fraction_bits);
  uint64_t significand = field == 0 ? fraction : fraction | From.implicit_one();
  const int leading = 63 - std::countl_zero(significand);
  significand <<= 61 - leading;
  const int exponent = std::max(field, 1) - From.bias() + leading - From.fraction_bits + To.bias();

  const int dropped = 61 - To.fraction_bits + std::max(1 - exponent, 0);
  if (dropped > 62) return sign;
  const uint64_t odd = (significand >> dropped) & 1;
  const uint64_t rounded = (significand + (uint64_t{1} << (dropped - 1)) - 1 + odd) >> dropped;
  // The leading one, and any carry from rounding, add to the exponent.
  const uint64_t below = static_cast<uint64_t>(std::max(exponent - 1, 0)) << To.fraction_bits;
  return sign | std::min(below + rounded, To.infinity());
}

}  // namespace tenon::cpu
