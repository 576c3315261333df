// Scalar arithmetic.
#include <unordered_map>

#include "syntax.h"

namespace isa {
namespace {

// A 32-bit operand arrives zero-extended, and a 32-bit result is cut.
struct Inputs {
  u64 a, b, old;
  bool& scc;

  i64 sa() const { return static_cast<i32>(a); }
  i64 sb() const { return static_cast<i32>(b); }

  u64 Carry(u64 sum) const {
    scc = sum >> 32 != 0;
    return sum;
  }
  u64 Overflow(i64 sum) const {
    scc = sum != static_cast<i32>(sum);
    return sum;
  }
  u64 Choose(bool first) const {
    scc = first;
    return first ? a : b;
  }
  // The bit field of `value` that b describes.
  u64 Extract(u64 value, u32 first, bool is_signed) const {
    const u32 width = std::min(Field(b, 16, 7), 64U);
    if (width == 0) return 0;
    if (!is_signed) return value >> first << (64 - width) >> (64 - width);
    return static_cast<i64>(value) >> first << (64 - width) >> (64 - width);
  }
};

using Compute = u64 (*)(const Inputs&);

struct Operation {
  std::string_view sources;
  bool tests_result;  // SCC says whether the result is not zero.
  Compute compute;
};

#define AS(expression) [](const Inputs& x) -> u64 { return expression; }

// These come in _b32 and _b64, and most of them in _saveexec_b64.
const std::unordered_map<std::string_view, Compute> kLogic = {
    {"and", AS(x.a & x.b)},     {"or", AS(x.a | x.b)},      {"xor", AS(x.a ^ x.b)},
    {"andn2", AS(x.a & ~x.b)},  {"orn2", AS(x.a | ~x.b)},   {"andn1", AS(~x.a & x.b)},
    {"orn1", AS(~x.a | x.b)},   {"nand", AS(~(x.a & x.b))}, {"nor", AS(~(x.a | x.b))},
    {"xnor", AS(~(x.a ^ x.b))},
};

const std::unordered_map<std::string_view, Operation> kOperations = {
    {"mov_b32", {"u", false, AS(x.a)}},
    {"mov_b64", {"U", false, AS(x.a)}},
    {"movk_i32", {"u", false, AS(static_cast<int16_t>(x.a))}},
    {"cmov_b32", {"u", false, AS(x.scc ? x.a : x.old)}},
    {"cmov_b64", {"U", false, AS(x.scc ? x.a : x.old)}},
    {"cmovk_i32", {"u", false, AS(x.scc ? static_cast<int16_t>(x.a) : x.old)}},
    {"cselect_b32", {"uu", false, AS(x.scc ? x.a : x.b)}},
    {"cselect_b64", {"UU", false, AS(x.scc ? x.a : x.b)}},
    {"add_u32", {"uu", false, AS(x.Carry(x.a + x.b))}},
    {"sub_u32", {"uu", false, AS(x.Carry(x.a - x.b))}},
    {"addc_u32", {"uu", false, AS(x.Carry(x.a + x.b + x.scc))}},
    {"subb_u32", {"uu", false, AS(x.Carry(x.a - x.b - x.scc))}},
    {"add_i32", {"uu", false, AS(x.Overflow(x.sa() + x.sb()))}},
    {"sub_i32", {"uu", false, AS(x.Overflow(x.sa() - x.sb()))}},
    {"addk_i32",
     {"u", false, AS(x.Overflow(i64{static_cast<i32>(x.old)} + static_cast<int16_t>(x.a)))}},
    {"lshl1_add_u32", {"uu", false, AS(x.Carry((x.a << 1) + x.b))}},
    {"lshl2_add_u32", {"uu", false, AS(x.Carry((x.a << 2) + x.b))}},
    {"lshl3_add_u32", {"uu", false, AS(x.Carry((x.a << 3) + x.b))}},
    {"lshl4_add_u32", {"uu", false, AS(x.Carry((x.a << 4) + x.b))}},
    {"mul_i32", {"uu", false, AS(x.a * x.b)}},
    {"mulk_i32", {"u", false, AS(x.old * static_cast<int16_t>(x.a))}},
    {"mul_hi_u32", {"uu", false, AS(x.a * x.b >> 32)}},
    {"mul_hi_i32", {"uu", false, AS(x.sa() * x.sb() >> 32)}},
    {"min_i32", {"uu", false, AS(x.Choose(x.sa() < x.sb()))}},
    {"min_u32", {"uu", false, AS(x.Choose(x.a < x.b))}},
    {"max_i32", {"uu", false, AS(x.Choose(x.sa() >= x.sb()))}},
    {"max_u32", {"uu", false, AS(x.Choose(x.a >= x.b))}},
    {"abs_i32", {"u", true, AS(std::abs(x.sa()))}},
    {"absdiff_i32", {"uu", true, AS(std::abs(i64{static_cast<i32>(x.a - x.b)}))}},
    {"not_b32", {"u", true, AS(~x.a)}},
    {"not_b64", {"U", true, AS(~x.a)}},
    {"lshl_b32", {"uu", true, AS(x.a << x.b % 32)}},
    {"lshl_b64", {"Uu", true, AS(x.a << x.b % 64)}},
    {"lshr_b32", {"uu", true, AS(x.a >> x.b % 32)}},
    {"lshr_b64", {"Uu", true, AS(x.a >> x.b % 64)}},
    {"ashr_i32", {"uu", true, AS(x.sa() >> x.b % 32)}},
    {"ashr_i64", {"Iu", true, AS(static_cast<i64>(x.a) >> x.b % 64)}},
    {"bfm_b32", {"uu", false, AS(((u64{1} << x.a % 32) - 1) << x.b % 32)}},
    {"bfm_b64", {"uu", false, AS(((u64{1} << x.a % 64) - 1) << x.b % 64)}},
    {"bfe_u32", {"uu", true, AS(x.Extract(x.a, x.b % 32, false))}},
    {"bfe_i32", {"uu", true, AS(x.Extract(x.sa(), x.b % 32, true))}},
    {"bfe_u64", {"Uu", true, AS(x.Extract(x.a, x.b % 64, false))}},
    {"bfe_i64", {"Iu", true, AS(x.Extract(x.a, x.b % 64, true))}},
    {"brev_b32", {"u", false, AS(ReverseBits(x.a))}},
    {"brev_b64", {"U", false, AS(u64{ReverseBits(x.a)} << 32 | ReverseBits(x.a >> 32))}},
    {"bcnt0_i32_b32", {"u", true, AS(32 - std::popcount(x.a))}},
    {"bcnt0_i32_b64", {"U", true, AS(64 - std::popcount(x.a))}},
    {"bcnt1_i32_b32", {"u", true, AS(std::popcount(x.a))}},
    {"bcnt1_i32_b64", {"U", true, AS(std::popcount(x.a))}},
    {"ff0_i32_b32", {"u", false, AS(TrailingZeros<u32>(~x.a))}},
    {"ff0_i32_b64", {"U", false, AS(TrailingZeros(~x.a))}},
    {"ff1_i32_b32", {"u", false, AS(TrailingZeros(x.a))}},
    {"ff1_i32_b64", {"U", false, AS(TrailingZeros(x.a))}},
    {"flbit_i32_b32", {"u", false, AS(LeadingZeros<u32>(x.a))}},
    {"flbit_i32_b64", {"U", false, AS(LeadingZeros(x.a))}},
    {"flbit_i32", {"u", false, AS(LeadingZeros<u32>(x.sa() < 0 ? ~x.a : x.a))}},
    {"flbit_i32_i64", {"I", false, AS(LeadingZeros(x.a >> 63 != 0 ? ~x.a : x.a))}},
    {"sext_i32_i8", {"u", false, AS(static_cast<i64>(x.a << 56) >> 56)}},
    {"sext_i32_i16", {"u", false, AS(static_cast<int16_t>(x.a))}},
    {"bitset0_b32", {"u", false, AS(x.old & ~(u64{1} << x.a % 32))}},
    {"bitset0_b64", {"u", false, AS(x.old & ~(u64{1} << x.a % 64))}},
    {"bitset1_b32", {"u", false, AS(x.old | u64{1} << x.a % 32)}},
    {"bitset1_b64", {"u", false, AS(x.old | u64{1} << x.a % 64)}},
    {"pack_ll_b32_b16", {"uu", false, AS((x.a & 0xffff) | x.b << 16)}},
    {"pack_lh_b32_b16", {"uu", false, AS((x.a & 0xffff) | (x.b & 0xffff0000))}},
    {"pack_hh_b32_b16", {"uu", false, AS(x.a >> 16 | (x.b & 0xffff0000))}},
};

#undef AS

Action Apply(Syntax& syntax, const Operation& operation) {
  const Operand to = syntax.Get(0);
  const Operand a = syntax.Get(1, operation.sources[0]);
  const Operand b = operation.sources.size() > 1 ? syntax.Get(2, operation.sources[1]) : Operand{};
  return [=](Wave& wave) {
    wave.Set(to, operation.compute({wave.Get(a), wave.Get(b), wave.Get(to), wave.scc}));
    if (operation.tests_result) wave.scc = wave.Get(to) != 0;
  };
}

Action SaveExec(Syntax& syntax, Compute compute) {
  return [compute, to = syntax.Get(0), from = syntax.Get(1, kUnsigned64)](Wave& wave) {
    const u64 before = wave.exec();
    const u64 after = compute({wave.Get(from), before, 0, wave.scc});
    wave.Set(to, before);
    wave.SetPair(kExec, after);
    wave.scc = after != 0;
  };
}

// `name` is such as lt_i32.
Action Compare(Syntax& syntax, std::string_view name, bool short_constant) {
  // A relation's place here has a bit for each of less, equal and greater.
  constexpr std::array<std::string_view, 7> kRelations{"", "lt", "eq", "le", "gt", "lg", "ge"};
  const auto relation = std::ranges::find(kRelations, name.substr(0, 2)) - kRelations.begin();
  const bool is_signed = name.ends_with("i32");
  const char type = name.ends_with("64") ? kUnsigned64 : kWord;
  const Operand a = syntax.Get(0, type);
  Operand b = syntax.Get(1, type);
  if (short_constant) {
    b.value = is_signed ? static_cast<u32>(static_cast<int16_t>(b.value)) : b.value & 0xffff;
  }
  return [=, bias = is_signed ? 0x80000000 : 0](Wave& wave) {
    const u64 x = wave.Get(a) ^ bias, y = wave.Get(b) ^ bias;
    wave.scc = (relation & (x < y ? 1 : x == y ? 2 : 4)) != 0;
  };
}

Action TestBit(Syntax& syntax, std::string_view name) {
  const bool wide = name.ends_with("64");
  return [a = syntax.Get(0, wide ? kUnsigned64 : kWord), b = syntax.Get(1), bits = wide ? 64 : 32,
          wanted = name[0] == '1' ? 1U : 0U](Wave& wave) {
    wave.scc = (wave.Get(a) >> wave.Get(b) % bits & 1) == wanted;
  };
}

// Moves from or to the register that M0 counts from the one named.
Action MoveRelative(Syntax& syntax, bool from_relative) {
  Operand to = syntax.Get(0);
  return [=, from = syntax.Get(1, to.count == 2 ? kUnsigned64 : kWord)](Wave& wave) {
    Operand source = from, result = to;
    Operand& moved = from_relative ? source : result;
    // The hardware does not fault, and LLVM may index out of range when it discards the value.
    if (u64{moved.index} + wave.s[kM0] + moved.count > kFlatScratch) return;
    moved.index += wave.s[kM0];
    wave.Set(result, wave.Get(source));
  };
}

}  // namespace

Action DecodeScalar(Syntax& syntax) {
  std::string_view name = syntax.name;
  if (!RemovePrefix(name, "s_")) return {};
  if (const auto found = kOperations.find(name); found != kOperations.end()) {
    return Apply(syntax, found->second);
  }
  if (RemovePrefix(name, "cmp_")) return Compare(syntax, name, false);
  if (RemovePrefix(name, "cmpk_")) return Compare(syntax, name, true);
  if (RemovePrefix(name, "bitcmp")) return TestBit(syntax, name);
  if (RemovePrefix(name, "movrel")) return MoveRelative(syntax, name[0] == 's');
  const bool saves = RemoveSuffix(name, "_saveexec_b64");
  const bool wide = RemoveSuffix(name, "_b64");
  RemoveSuffix(name, "_b32");
  const auto logic = kLogic.find(name);
  if (logic == kLogic.end()) return {};
  return saves ? SaveExec(syntax, logic->second)
               : Apply(syntax, {wide ? "UU" : "uu", true, logic->second});
}

}  // namespace isa
