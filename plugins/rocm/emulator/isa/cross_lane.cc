// Vector instructions that move values between lanes or registers.
#include "cross_lane.h"

namespace isa {
namespace {

// Gives each lane's source, which may be negative or past the wave if there is none.
std::function<int(int)> TakePattern(Syntax& syntax) {
  if (const u32 quad = syntax.List("quad_perm", ~0U, 2); quad != ~0U) {
    return [quad](int lane) { return (lane & ~3) + Field(quad, lane % 4 * 2, 2); };
  }
  if (const int by = syntax.Number("row_shl")) {
    return [by](int lane) { return lane % 16 + by < 16 ? lane + by : -1; };
  }
  if (const int by = syntax.Number("row_shr")) {
    return [by](int lane) { return lane % 16 >= by ? lane - by : -1; };
  }
  if (const int by = syntax.Number("row_ror")) {
    return [by](int lane) { return (lane & ~15) + ((lane - by) & 15); };
  }
  if (const int last = syntax.Number("row_bcast")) {
    if (last == 15) return [](int lane) { return (lane & ~15) - 1; };
    return [](int lane) { return lane >= 32 ? 31 : -1; };
  }
  if (const int chosen = syntax.Number("row_newbcast", -1); chosen >= 0) {
    return [chosen](int lane) { return (lane & ~15) + chosen; };
  }
  if (syntax.Flag("wave_shl")) return [](int lane) { return lane + 1; };
  if (syntax.Flag("wave_shr")) return [](int lane) { return lane - 1; };
  if (syntax.Flag("wave_rol")) return [](int lane) { return (lane + 1) & 63; };
  if (syntax.Flag("wave_ror")) return [](int lane) { return (lane - 1) & 63; };
  if (syntax.Flag("row_mirror")) return [](int lane) { return lane ^ 15; };
  if (syntax.Flag("row_half_mirror")) return [](int lane) { return lane ^ 7; };
  throw Fault("unknown modifier of DPP");
}

// Swaps the first register's odd groups of `width` lanes with the second's even groups.
Action SwapGroups(Syntax& syntax, int width) {
  return [width, first = syntax.Vector(0), second = syntax.Vector(1)](Wave& wave) {
    const Lanes odd = wave.v[first.index], even = wave.v[second.index];
    ForEachLane(wave.exec(), [&](int lane) {
      if ((lane & width) != 0) {
        wave.v[first.index][lane] = even[lane - width];
      } else {
        wave.v[second.index][lane] = odd[lane + width];
      }
    });
  };
}

// op_sel picks a word of the first source for the low result, and of the second for the high.
Action MovePair(Syntax& syntax) {
  const u32 select = syntax.List("op_sel");
  syntax.Take("op_sel_hi");
  const Operand to = syntax.Vector(0), first = syntax.Get(1), second = syntax.Get(2);
  return [=](Wave& wave) {
    const auto word = [&](const Operand& from, u32 high, int lane) -> u32 {
      if (from.kind == Operand::kVector) return wave.v[from.index + high][lane];
      if (from.kind == Operand::kScalar) return wave.s[from.index + high];
      return high != 0 ? HighWordOfConstant(from.value) : from.value;
    };
    ForEachLane(wave.exec(), [&](int lane) {
      const u32 low = word(first, select % 2, lane), high = word(second, select / 2, lane);
      wave.v[to.index][lane] = low;
      wave.v[to.index + 1][lane] = high;
    });
  };
}

}  // namespace

Dpp::Dpp(Syntax& syntax) : zero_if_missing_(syntax.Flag("bound_ctrl")) {
  const auto pattern = TakePattern(syntax);
  const u32 rows = syntax.Number("row_mask", 15), banks = syntax.Number("bank_mask", 15);
  for (int lane = 0; lane < kLanes; ++lane) {
    const int source = pattern(lane);
    source_[lane] = source >= 0 && source < kLanes ? source : kNoLane;
    enabled_ |= u64{Field(rows, lane / 16, 1) & Field(banks, lane / 4 % 4, 1)} << lane;
  }
}

u64 Dpp::Written(u64 exec) const {
  if (zero_if_missing_) return exec & enabled_;
  u64 written = 0;
  ForEachLane(exec & enabled_, [&](int lane) { written |= u64{Reads(lane, exec)} << lane; });
  return written;
}

const u32* Dpp::Move(const Lanes& from, u64 exec, Lanes& to) const {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = Reads(lane, exec) ? from[source_[lane]] : 0;
  return to.data();
}

Action DecodeCrossLane(Syntax& syntax) {
  const std::string& name = syntax.name;
  if (name == "v_readfirstlane_b32") {
    return [to = syntax.Get(0), from = syntax.Vector(1)](Wave& wave) {
      wave.Set(to, wave.v[from.index][std::countr_zero(wave.exec()) % kLanes]);
    };
  }
  if (name == "v_readlane_b32") {
    return [to = syntax.Get(0), from = syntax.Vector(1), lane = syntax.Get(2)](Wave& wave) {
      wave.Set(to, wave.v[from.index][wave.Get(lane) % kLanes]);
    };
  }
  if (name == "v_writelane_b32") {
    return [to = syntax.Vector(0), from = syntax.Get(1), lane = syntax.Get(2)](Wave& wave) {
      wave.v[to.index][wave.Get(lane) % kLanes] = wave.Get(from);
    };
  }
  if (name == "v_swap_b32") {
    return [a = syntax.Vector(0).index, b = syntax.Vector(1).index](Wave& wave) {
      ForEachLane(wave.exec(), [&](int lane) { std::swap(wave.v[a][lane], wave.v[b][lane]); });
    };
  }
  if (name == "v_pk_mov_b32") return MovePair(syntax);
  if (name == "v_permlane16_swap_b32") return SwapGroups(syntax, 16);
  if (name == "v_permlane32_swap_b32") return SwapGroups(syntax, 32);
  return {};
}

}  // namespace isa
