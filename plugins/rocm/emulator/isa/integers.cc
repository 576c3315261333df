// Lanewise operations on integers and bits.
#include <algorithm>

#include "lanewise.h"

namespace isa {
namespace {

i32 Signed24(u32 x) { return static_cast<i32>(x << 8) >> 8; }
u32 Unsigned24(u32 x) { return x & 0xffffff; }
u32 Distance(u32 a, u32 b) { return std::max(a, b) - std::min(a, b); }
i32 Saturate(i64 x) { return static_cast<i32>(std::clamp<i64>(x, INT32_MIN, INT32_MAX)); }

Flagged<u32> Add(u32 a, u32 b, u32 carry) {
  const u32 sum = a + b + (carry & 1);
  return {sum, static_cast<i32>((a & b) | ((a | b) & ~sum)) < 0};
}

Flagged<u32> Subtract(u32 a, u32 b, u32 borrow) {
  const u32 difference = a - b - (borrow & 1);
  return {difference, static_cast<i32>((~a & b) | ((~a | b) & difference)) < 0};
}

u32 PermuteBytes(u32 high, u32 low, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int at = 0; at < 32; at += 8) {
    const u32 selector = selectors >> at & 0xff;
    const u32 byte = ((selector & 4) != 0 ? high : low) >> (selector & 3) * 8;
    const u32 sign = -(((selector & 2) != 0 ? high : low) >> ((selector & 1) * 16 + 15) & 1);
    result |= ((selector < 8     ? byte
                : selector < 12  ? sign
                : selector == 12 ? 0
                                 : ~0U) &
               0xff)
              << at;
  }
  return result;
}

u32 TruthTable(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    result |= -(table >> row & 1) & ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) &
              ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

template <class T, int kBits>
u32 Dot(u32 a, u32 b, u32 sum) {
  for (int left = 0; left < 32; left += kBits) {
    sum += static_cast<u32>(static_cast<T>(a << left) >> (32 - kBits)) *
           static_cast<u32>(static_cast<T>(b << left) >> (32 - kBits));
  }
  return sum;
}

void AddArithmetic(LaneTable& t) {
  const LaneLoop add = Each([](u32 a, u32 b) { return a + b; });
  const LaneLoop subtract = Each([](u32 a, u32 b) { return a - b; });
  t.Add(
      "add_u32:uuu add_i32:uuu add_u16:www add_u16+clamp:www pk_add_u16:www "
      "pk_add_u16+clamp:www",
      add);
  t.Add(
      "sub_u32:uuu sub_i32:uuu sub_u16:www sub_u16+clamp:www pk_sub_u16:www "
      "pk_sub_u16+clamp:www",
      subtract);
  t.Add("add_i16:sss add_i16+clamp:sss pk_add_i16:sss pk_add_i16+clamp:sss", add, kKeepsOtherHalf);
  t.Add("sub_i16:sss sub_i16+clamp:sss pk_sub_i16:sss pk_sub_i16+clamp:sss", subtract,
        kKeepsOtherHalf);
  t.Add("subrev_u32:uuu subrev_u16:www subrev_u16+clamp:www",
        Each([](u32 a, u32 b) { return b - a; }));
  t.Add("add_u32+clamp:uuu", Each([](u32 a, u32 b) { return a + std::min(b, ~a); }));
  t.Add("sub_u32+clamp:uuu", Each([](u32 a, u32 b) { return a - std::min(a, b); }));
  t.Add("subrev_u32+clamp:uuu", Each([](u32 a, u32 b) { return b - std::min(a, b); }));
  t.Add("add_i32+clamp:uuu", Each([](i32 a, i32 b) { return Saturate(i64{a} + b); }));
  t.Add("sub_i32+clamp:uuu", Each([](i32 a, i32 b) { return Saturate(i64{a} - b); }));
  t.Add("add_co_u32:uuu", Each([](u32 a, u32 b) { return Add(a, b, 0); }), kWritesFlags);
  t.Add("sub_co_u32:uuu", Each([](u32 a, u32 b) { return Subtract(a, b, 0); }), kWritesFlags);
  t.Add("subrev_co_u32:uuu", Each([](u32 a, u32 b) { return Subtract(b, a, 0); }), kWritesFlags);
  t.Add("addc_co_u32:uuum", Each([](u32 a, u32 b, u32 c) { return Add(a, b, c); }), kWritesFlags);
  t.Add("subb_co_u32:uuum", Each([](u32 a, u32 b, u32 c) { return Subtract(a, b, c); }),
        kWritesFlags);
  t.Add("subbrev_co_u32:uuum", Each([](u32 a, u32 b, u32 c) { return Subtract(b, a, c); }),
        kWritesFlags);
  t.Add("add3_u32:uuuu", Each([](u32 a, u32 b, u32 c) { return a + b + c; }));
  t.Add("xad_u32:uuuu", Each([](u32 a, u32 b, u32 c) { return (a ^ b) + c; }));
  t.Add("lshl_add_u32:uuuu", Each([](u32 a, u32 b, u32 c) { return (a << b % 32) + c; }));
  t.Add("add_lshl_u32:uuuu", Each([](u32 a, u32 b, u32 c) { return (a + b) << c % 32; }));
  t.Add("lshl_add_u64:UUuU", Each([](u64 a, u32 b, u64 c) { return (a << b % 8) + c; }));
  t.Add("sad_u32:uuuu", Each([](u32 a, u32 b, u32 c) { return Distance(a, b) + c; }));
  t.Add("sad_u16:uuuu", Each([](u32 a, u32 b, u32 c) {
          return Distance(a & 0xffff, b & 0xffff) + Distance(a >> 16, b >> 16) + c;
        }));
  t.Add("sad_u8:uuuu", Each([](u32 a, u32 b, u32 c) {
          for (int at = 0; at < 32; at += 8) c += Distance(Field(a, at, 8), Field(b, at, 8));
          return c;
        }));
}

void AddProducts(LaneTable& t) {
  t.Add("mul_lo_u32:uuu mul_lo_u16:www pk_mul_lo_u16:www",
        Each([](u32 a, u32 b) { return a * b; }));
  t.Add("mul_hi_u32:uuu", Each([](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; }));
  t.Add("mul_hi_i32:uuu", Each([](i32 a, i32 b) -> u32 { return i64{a} * b >> 32; }));
  t.Add("mul_u32_u24:uuu", Each([](u32 a, u32 b) { return Unsigned24(a) * Unsigned24(b); }));
  t.Add("mul_i32_i24:uuu",
        Each([](u32 a, u32 b) -> u32 { return i64{Signed24(a)} * Signed24(b); }));
  t.Add("mul_hi_u32_u24:uuu",
        Each([](u32 a, u32 b) -> u32 { return u64{Unsigned24(a)} * Unsigned24(b) >> 32; }));
  t.Add("mul_hi_i32_i24:uuu",
        Each([](u32 a, u32 b) -> u32 { return i64{Signed24(a)} * Signed24(b) >> 32; }));
  t.Add("mad_u32_u24:uuuu",
        Each([](u32 a, u32 b, u32 c) { return Unsigned24(a) * Unsigned24(b) + c; }));
  t.Add("mad_i32_i24:uuuu",
        Each([](u32 a, u32 b, u32 c) -> u32 { return i64{Signed24(a)} * Signed24(b) + c; }));
  const LaneLoop mad = Each([](u32 a, u32 b, u32 c) { return a * b + c; });
  t.Add("mad_u32_u16:uwwu mad_i32_i16:ussu mad_legacy_u16:wwww mad_legacy_i16:ssss", mad);
  t.Add("mad_u16:wwww mad_i16:ssss pk_mad_u16:wwww pk_mad_i16:ssss", mad, kKeepsOtherHalf);
  t.Add("mad_u64_u32:UuuU", Each([](u32 a, u32 b, u64 c) {
          const u64 sum = u64{a} * b + c;
          return Flagged<u64>{sum, sum < c};
        }),
        kWritesFlags);
  t.Add("mad_i64_i32:IuuI", Each([](i32 a, i32 b, i64 c) {
          const __int128 sum = static_cast<__int128>(i64{a} * b) + c;
          return Flagged<u64>{static_cast<u64>(sum), sum < 0};
        }),
        kWritesFlags);
  const auto dot = [&](const std::string& count, const std::string& types, LaneLoop loop) {
    t.Add("dot" + count + "_" + types + ":uuuu", loop);
    t.Add("dot" + count + "c_" + types + ":uuuu", loop, kReadsResult);
  };
  dot("2", "i32_i16", Each([](u32 a, u32 b, u32 c) { return Dot<i32, 16>(a, b, c); }));
  dot("2", "u32_u16", Each([](u32 a, u32 b, u32 c) { return Dot<u32, 16>(a, b, c); }));
  dot("4", "i32_i8", Each([](u32 a, u32 b, u32 c) { return Dot<i32, 8>(a, b, c); }));
  dot("4", "u32_u8", Each([](u32 a, u32 b, u32 c) { return Dot<u32, 8>(a, b, c); }));
  dot("8", "i32_i4", Each([](u32 a, u32 b, u32 c) { return Dot<i32, 4>(a, b, c); }));
  dot("8", "u32_u4", Each([](u32 a, u32 b, u32 c) { return Dot<u32, 4>(a, b, c); }));
}

// `sign` is i or u, and `narrow` the type of its 16-bit form.
template <class T>
void AddOrderings(LaneTable& t, char sign, char narrow) {
  const auto add = [&](const std::string& stem, int operands, LaneLoop loop) {
    const std::string name = stem + '_' + sign, narrows(operands, narrow);
    t.Add(name + "32:" + std::string(operands, 'u'), loop);
    t.Add(name + "16:" + narrows + " pk_" + name + "16:" + narrows, loop,
          operands == 4 ? u32{kKeepsOtherHalf} : 0);
  };
  add("min", 3, Each([](T a, T b) -> T { return std::min(a, b); }));
  add("max", 3, Each([](T a, T b) -> T { return std::max(a, b); }));
  add("min3", 4, Each([](T a, T b, T c) -> T { return std::min(std::min(a, b), c); }));
  add("max3", 4, Each([](T a, T b, T c) -> T { return std::max(std::max(a, b), c); }));
  add("med3", 4, Each([](T a, T b, T c) -> T {
        return std::max(std::min(a, b), std::min(std::max(a, b), c));
      }));
}

// A form is such as "i32:muu". A relation has a bit for each of less, equal and greater.
template <class T>
void AddComparisons(LaneTable& t, std::initializer_list<const char*> forms) {
  const LaneLoop loop = Each([](T a, T b, Context context) {
    return ((a < b ? 1 : a == b ? 2 : 4) & context.immediate) != 0;
  });
  for (const char* form : forms) {
    u32 relation = 0;
    for (const std::string name : {"f_", "lt_", "eq_", "le_", "gt_", "ne_", "ge_", "t_"}) {
      t.Add("cmp_" + name + form, loop, 0, relation);
      t.Add("cmpx_" + name + form, loop, kWritesExec, relation++);
    }
  }
}

void AddBits(LaneTable& t) {
  t.Add("mov_b32:uu accvgpr_read_b32:uu accvgpr_write_b32:uu accvgpr_mov_b32:uu",
        Each([](u32 a) { return a; }));
  t.Add("mov_b64:UU", Each([](u64 a) { return a; }));
  t.Add("cndmask_b32:uuum",
        Each([](u32 a, u32 b, u32 chosen) { return (a & ~chosen) | (b & chosen); }));
  t.Add("not_b32:uu", Each([](u32 a) { return ~a; }));
  t.Add("and_b32:uuu", Each([](u32 a, u32 b) { return a & b; }));
  t.Add("or_b32:uuu", Each([](u32 a, u32 b) { return a | b; }));
  t.Add("xor_b32:uuu", Each([](u32 a, u32 b) { return a ^ b; }));
  t.Add("xnor_b32:uuu", Each([](u32 a, u32 b) { return ~(a ^ b); }));
  t.Add("or3_b32:uuuu", Each([](u32 a, u32 b, u32 c) { return a | b | c; }));
  t.Add("and_or_b32:uuuu", Each([](u32 a, u32 b, u32 c) { return (a & b) | c; }));
  t.Add("lshl_or_b32:uuuu", Each([](u32 a, u32 b, u32 c) { return a << b % 32 | c; }));
  t.Add("bfi_b32:uuuu", Each([](u32 a, u32 b, u32 c) { return (a & b) | (~a & c); }));
  const LaneLoop bitop =
      Each([](u32 a, u32 b, u32 c, Context x) { return TruthTable(a, b, c, x.immediate); });
  t.Add("bitop3_b32:uuuu", bitop);
  t.Add("bitop3_b16:wwww", bitop, kKeepsOtherHalf);
  t.Add("lshlrev_b32:uuu", Each([](u32 by, u32 x) { return x << by % 32; }));
  t.Add("lshrrev_b32:uuu", Each([](u32 by, u32 x) { return x >> by % 32; }));
  t.Add("ashrrev_i32:uuu", Each([](u32 by, i32 x) { return x >> by % 32; }));
  t.Add("lshlrev_b16:www pk_lshlrev_b16:www", Each([](u32 by, u32 x) { return x << by % 16; }));
  t.Add("lshrrev_b16:www pk_lshrrev_b16:www", Each([](u32 by, u32 x) { return x >> by % 16; }));
  t.Add("ashrrev_i16:sws pk_ashrrev_i16:sws", Each([](u32 by, i32 x) { return x >> by % 16; }));
  t.Add("lshlrev_b64:UuU", Each([](u32 by, u64 x) { return x << by % 64; }));
  t.Add("lshrrev_b64:UuU", Each([](u32 by, u64 x) { return x >> by % 64; }));
  t.Add("ashrrev_i64:IuI", Each([](u32 by, i64 x) { return x >> by % 64; }));
  t.Add("bfm_b32:uuu", Each([](u32 width, u32 at) { return ((1U << width % 32) - 1) << at % 32; }));
  t.Add("bfe_u32:uuuu",
        Each([](u32 x, u32 at, u32 width) { return x >> at % 32 & ((1U << width % 32) - 1); }));
  t.Add("bfe_i32:uuuu", Each([](i32 x, u32 at, u32 width) {
          return width % 32 == 0 ? 0 : x >> at % 32 << -width % 32 >> -width % 32;
        }));
  t.Add("alignbit_b32:uuuu",
        Each([](u32 a, u32 b, u32 by) { return a << 1 << ~by % 32 | b >> by % 32; }));
  t.Add("alignbyte_b32:uuuu",
        Each([](u32 a, u32 b, u32 by) -> u32 { return (u64{a} << 32 | b) >> by % 4 * 8; }));
  t.Add("perm_b32:uuuu", Each([](u32 a, u32 b, u32 c) { return PermuteBytes(a, b, c); }));
  t.Add("bfrev_b32:uu", Each([](u32 a) { return ReverseBits(a); }));
  t.Add("ffbh_u32:uu", Each([](u32 a) { return LeadingZeros(a); }));
  t.Add("ffbh_i32:uu", Each([](i32 a) { return LeadingZeros<u32>(a < 0 ? ~a : a); }));
  t.Add("ffbl_b32:uu", Each([](u32 a) { return TrailingZeros(a); }));
  t.Add("bcnt_u32_b32:uuu", Each([](u32 a, u32 b) { return std::popcount(a) + b; }));
  t.Add("mbcnt_lo_u32_b32:uuu", Each([](u32 a, u32 b, Context x) {
          return std::popcount(a & ((u64{1} << x.lane) - 1)) + b;
        }));
  t.Add("mbcnt_hi_u32_b32:uuu", Each([](u32 a, u32 b, Context x) {
          return std::popcount(a & ((u64{1} << x.lane) - 1) >> 32) + b;
        }));
}

}  // namespace

void AddIntegerOperations(LaneTable& table) {
  AddArithmetic(table);
  AddProducts(table);
  AddOrderings<i32>(table, 'i', 's');
  AddOrderings<u32>(table, 'u', 'w');
  AddComparisons<i32>(table, {"i32:muu", "i16:mss"});
  AddComparisons<u32>(table, {"u32:muu", "u16:mww"});
  AddComparisons<i64>(table, {"i64:mII"});
  AddComparisons<u64>(table, {"u64:mUU"});
  AddBits(table);
}

}  // namespace isa
