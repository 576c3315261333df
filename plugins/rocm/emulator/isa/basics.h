// What every part of the emulator shares.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace isa {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

enum class Chip { kGfx942, kGfx950 };

inline const char* Name(Chip chip) { return chip == Chip::kGfx942 ? "gfx942" : "gfx950"; }

constexpr int kLanes = 64;
constexpr u64 kAllLanes = ~u64{0};

// One vector register.
struct alignas(32) Lanes : std::array<u32, kLanes> {};

// Something that a kernel must not do, or that the emulator does not know how to do.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

inline std::string Hex(u64 value) {
  std::array<char, 20> text{};
  std::snprintf(text.data(), text.size(), "0x%lx", value);
  return text.data();
}

template <class T>
T Read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void Write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

constexpr u32 Field(u64 word, int first, int count) {
  return (word >> first) & ((u64{1} << count) - 1);
}

constexpr u64 RoundUp(u64 value, u64 step) { return (value + step - 1) / step * step; }

inline float AsFloat(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 AsBits(float value) { return std::bit_cast<u32>(value); }

inline u32 ReverseBits(u32 x) {
  x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
  x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
  return __builtin_bswap32((x & 0x0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f));
}

// The instruction set's bit searches give -1 when they find nothing.
template <class T>
u32 LeadingZeros(T x) {
  return x != 0 ? std::countl_zero(x) : -1;
}

template <class T>
u32 TrailingZeros(T x) {
  return x != 0 ? std::countr_zero(x) : -1;
}

template <class Visit>
void ForEachLane(u64 mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

}  // namespace isa
