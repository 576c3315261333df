#pragma once

#include "syntax.h"

namespace isa {

// The DPP modifiers, with which each lane takes its first source from another.
class Dpp {
 public:
  explicit Dpp(Syntax& syntax);

  u64 Written(u64 exec) const;
  const u32* Move(const Lanes& from, u64 exec, Lanes& to) const;

 private:
  static constexpr u8 kNoLane = kLanes;

  bool Reads(int lane, u64 exec) const {
    return source_[lane] != kNoLane && (exec >> source_[lane] & 1) != 0;
  }

  std::array<u8, kLanes> source_{};
  u64 enabled_ = 0;
  bool zero_if_missing_;
};

}  // namespace isa
