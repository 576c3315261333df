// What memory instructions of every kind move between a lane and its address.
#pragma once

#include "syntax.h"

namespace isa {

struct Transfer {
  // Reads a name's ending, such as dwordx2, b128, sbyte or u16_d16_hi.
  static std::optional<Transfer> Named(std::string_view name);

  u32 bytes = 0;
  bool is_signed = false, half = false, high = false;

  // Bytes that are narrower than a word become one.
  u32 Extend(const u8* from) const {
    u32 value = bytes == 1 ? *from : Read<u16>(from);
    if (is_signed) value = static_cast<i32>(value << (32 - bytes * 8)) >> (32 - bytes * 8);
    // These chips correct errors in whole registers, so a load of one half clears the other.
    return high ? value << 16 : half ? value & 0xffff : value;
  }

  void ToLane(const u8* from, Lanes* to, int lane) const {
    if (bytes < 4) to[0][lane] = Extend(from);
    for (u32 word = 0; word < bytes / 4; ++word) to[word][lane] = Read<u32>(from + word * 4);
  }

  void FromLane(const Lanes* from, int lane, u8* to) const {
    if (bytes == 1) *to = from[0][lane] >> (high ? 16 : 0);
    if (bytes == 2) Write<u16>(to, from[0][lane] >> (high ? 16 : 0));
    for (u32 word = 0; word < bytes / 4; ++word) Write(to + word * 4, from[word][lane]);
  }
};

using LaneBytes = std::array<u8, 16>;

struct Atomic {
  // Reads a global operation's name, such as smin_x2 or add_f32.
  static std::optional<Atomic> Named(std::string_view name);

  u32 bytes;
  u64 (*update)(u64 old, u64 value, u64 expected);

  // `result` and `expected` may be null.
  void Apply(u8* at, const Lanes* value, const Lanes* expected, Lanes* result, int lane) const;
};

// Writes what a load brought for one lane straight to LDS, at M0 plus `offset`.
void DeliverToLds(Wave& wave, const Transfer& transfer, const u8* from, int lane, u32 offset,
                  u64 ticket);

}  // namespace isa
