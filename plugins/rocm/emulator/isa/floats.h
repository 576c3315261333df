// Floating-point formats narrower than 32 bits.
#pragma once

#include <immintrin.h>

#include <cmath>

#include "basics.h"

namespace isa {

inline float FromHalf(u32 bits) { return _cvtsh_ss(static_cast<u16>(bits)); }
inline u32 ToHalf(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
inline float FromBrainFloat(u32 bits) { return AsFloat(bits << 16); }

inline u32 ToBrainFloat(float value) {
  const u32 bits = AsBits(value);
  return std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Widens the low half of each word.
inline void FromHalves(const u32* halves, u32* floats, int count) {
  for (int at = 0; at < count; at += 8) {
    const __m256i words = Read<__m256i>(halves + at) & _mm256_set1_epi32(0xffff);
    const __m128i packed =
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    Write(floats + at, _mm256_cvtph_ps(packed));
  }
}

inline void ToHalves(u32* values, int count) {
  for (int at = 0; at < count; at += 8) {
    const __m128i packed = _mm256_cvtps_ph(Read<__m256>(values + at), _MM_FROUND_TO_NEAREST_INT);
    Write(values + at, _mm256_cvtepu16_epi32(packed));
  }
}

inline u32 FlushBits(u32 bits) { return (bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits; }
inline float Flush(float value) { return AsFloat(FlushBits(AsBits(value))); }

// A format of eight bits or fewer.
class Minifloat {
 public:
  // The first five are numbered as in the matrix instructions' cbsz and blgp.
  enum Kind : u8 { kE4M3, kE5M2, kE2M3, kE3M2, kE2M1, kE4M3Fnuz, kE5M2Fnuz };

  static const Minifloat& Of(Kind kind);
  // What the chip means by fp8, or by bf8.
  static const Minifloat& Byte(Chip chip, bool bf8);

  int bits() const { return bits_; }
  float Decode(u32 code) const { return values_[code & ((1U << bits_) - 1)]; }
  // Rounds to nearest even. Formats with no NaN always saturate.
  u32 Encode(double value, bool saturate) const;

 private:
  Minifloat(Kind kind, int exponent_bits, int fraction_bits, int bias, u32 largest);

  Kind kind_;
  int bits_, fraction_bits_, bias_;
  u32 largest_;
  std::array<float, 256> values_{};
};

// An E8M0 scale.
inline double ScaleOf(u32 exponent) {
  return exponent == 255 ? NAN : std::bit_cast<double>(u64{exponent + 1023 - 127} << 52);
}

}  // namespace isa
