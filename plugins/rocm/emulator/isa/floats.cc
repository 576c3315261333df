#include "floats.h"

#include <algorithm>

namespace isa {

Minifloat::Minifloat(Kind kind, int exponent_bits, int fraction_bits, int bias, u32 largest)
    : kind_(kind),
      bits_(1 + exponent_bits + fraction_bits),
      fraction_bits_(fraction_bits),
      bias_(bias),
      largest_(largest) {
  const u32 sign = 1U << (bits_ - 1);
  for (u32 code = 0; code < sign; ++code) {
    const int exponent = static_cast<int>(code >> fraction_bits);
    const u32 significand = Field(code, 0, fraction_bits) | (exponent != 0) << fraction_bits;
    float value =
        std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - fraction_bits);
    if (code > largest) value = kind == kE5M2 && code == largest + 1 ? INFINITY : NAN;
    values_[code] = value;
    values_[code | sign] = -value;
  }
  if (kind >= kE4M3Fnuz) values_[sign] = NAN;
}

const Minifloat& Minifloat::Of(Kind kind) {
  static const std::array formats{
      Minifloat(kE4M3, 4, 3, 7, 0x7e),     Minifloat(kE5M2, 5, 2, 15, 0x7b),
      Minifloat(kE2M3, 2, 3, 1, 0x1f),     Minifloat(kE3M2, 3, 2, 3, 0x1f),
      Minifloat(kE2M1, 2, 1, 1, 0x7),      Minifloat(kE4M3Fnuz, 4, 3, 8, 0x7f),
      Minifloat(kE5M2Fnuz, 5, 2, 16, 0x7f)};
  return formats.at(kind);
}

const Minifloat& Minifloat::Byte(Chip chip, bool bf8) {
  if (chip == Chip::kGfx942) return Of(bf8 ? kE5M2Fnuz : kE4M3Fnuz);
  return Of(bf8 ? kE5M2 : kE4M3);
}

u32 Minifloat::Encode(double value, bool saturate) const {
  const bool fnuz = kind_ >= kE4M3Fnuz;
  const u32 sign = std::signbit(value) ? 1U << (bits_ - 1) : 0;
  const u32 overflow = bits_ < 8 ? sign | largest_ : fnuz ? 0x80 : sign | (largest_ + 1);
  if (std::isnan(value) && kind_ == kE5M2) return sign | 0x7f;
  if (!std::isfinite(value)) return overflow;
  const int exponent = std::max(value == 0 ? -bias_ : std::ilogb(value), 1 - bias_);
  const auto steps =
      static_cast<u32>(std::nearbyint(std::ldexp(std::abs(value), fraction_bits_ - exponent)));
  const u32 code = ((exponent + bias_ - 1) << fraction_bits_) + steps;
  if (code > largest_) return saturate ? sign | largest_ : overflow;
  return code == 0 && fnuz ? 0 : sign | code;
}

}  // namespace isa
