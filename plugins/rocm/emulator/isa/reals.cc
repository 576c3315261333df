// Lanewise floating-point arithmetic. What the hardware approximates in f32 is rounded correctly.
#include <limits>
#include <numbers>

#include "floats.h"
#include "lanewise.h"
#include "wave.h"

namespace isa {
namespace {

template <class T>
struct Format {
  using Limits = std::numeric_limits<T>;
  using Bits = std::conditional_t<sizeof(T) == 4, u32, u64>;
  static constexpr int kFraction = Limits::digits - 1, kBias = Limits::max_exponent - 1;
  static constexpr Bits kQuiet = Bits{1} << (kFraction - 1);
  // Division scales by this when its operands' exponents are this far apart.
  static constexpr T kScale = sizeof(T) == 4 ? 0x1p64 : 0x1p128;
  static constexpr int kFarApart = sizeof(T) == 4 ? 96 : 768;

  static Bits Of(T x) { return std::bit_cast<Bits>(x); }
  static int Exponent(T x) { return static_cast<int>(Of(x) << 1 >> (kFraction + 1)); }
  static bool Signals(T x) { return std::isnan(x) & ((Of(x) & kQuiet) == 0); }
  static T Quiet(T x) { return std::bit_cast<T>(Of(x) | kQuiet); }
};

// A quiet NaN loses to a number, and -0 is below +0.
template <bool kMin, class T>
T Extreme(T a, T b, u32 mode) {
  using F = Format<T>;
  const T tie = std::bit_cast<T>(kMin ? F::Of(a) | F::Of(b) : F::Of(a) & F::Of(b));
  const T ordered = a == b ? tie : (kMin ? a < b : a > b) | std::isnan(b) ? a : b;
  const T signalled = F::Quiet(F::Signals(a) ? a : b);
  return ((mode & kIeee) != 0) & (F::Signals(a) | F::Signals(b)) ? signalled : ordered;
}

template <bool kMin>
float Extreme3(float a, float b, float c, u32 mode) {
  return Extreme<kMin>(Extreme<kMin>(a, b, mode), c, mode);
}

template <bool kMin>
float ExtremeOrNan(float a, float b, float c) {
  return std::isnan(a) | std::isnan(b) | std::isnan(c) ? NAN : Extreme3<kMin>(a, b, c, 0);
}

float Median(float a, float b, float c, u32 mode) {
  if (std::isnan(a) || std::isnan(b) || std::isnan(c)) return Extreme3<true>(a, b, c, mode);
  const float most = Extreme3<false>(a, b, c, mode);
  return Extreme<false>(most == a ? b : a, most == a || most == b ? c : b, mode);
}

// The result rounds to a half as the exact sum would: an inexact one is made odd.
float FmaForHalf(float a, float b, float c) {
  const double exact = static_cast<double>(a) * b + c;
  const auto near = static_cast<float>(exact);
  if (near == exact || !std::isfinite(exact)) return near;
  return AsFloat((AsBits(near) - (std::abs(near) > std::abs(exact) ? 1 : 0)) | 1);
}

// The hardware's f64 estimates are good to about half of the bits. Code must refine them.
double Estimate(double x) {
  return std::isnormal(x) ? std::bit_cast<double>(std::bit_cast<u64>(x) >> 24 << 24) : x;
}

template <class T>
T Fraction(T x, T below_one) {
  const T fraction = x - std::floor(x);
  return fraction > below_one ? below_one : fraction;
}

double Turns(float x) { return 2 * std::numbers::pi * std::remainder(double{x}, 1.0); }

// The manual's pseudocode for the next three does not divide correctly at the ends of the range.
// These rules are those that AMD's own simulator gives as measured.
template <class T>
Flagged<T> DivideScale(T x, T denominator, T numerator) {
  using F = Format<T>;
  const int below = F::Exponent(denominator), above = F::Exponent(numerator);
  const bool huge = above - below >= F::kFarApart, tiny = above - below <= -F::kFarApart;
  const bool is_denominator = F::Of(x) == F::Of(denominator);
  T factor = above <= F::kFraction + 1 ? F::kScale : 1;
  factor = tiny ? (is_denominator ? 1 : F::kScale) : factor;
  factor = below >= 2 * F::kBias - 1 ? (tiny & !is_denominator ? 1 : 1 / F::kScale) : factor;
  factor = below == 0 ? F::kScale : factor;
  factor = huge ? (is_denominator ? F::kScale : 1) : factor;
  return {(denominator == 0) | (numerator == 0) ? F::Limits::quiet_NaN() : x * factor,
          static_cast<bool>(huge | tiny)};
}

template <class T, class Wider>
T DivideFma(T a, T b, T c, u32 scaled) {
  using F = Format<T>;
  if (scaled == 0) return std::fma(a, b, c);
  const Wider factor = F::Exponent(c) > F::kBias ? F::kScale : 1 / F::kScale;
  return static_cast<T>(std::fma(Wider{a}, Wider{b}, Wider{c}) * factor);
}

template <class T>
T DivideFixup(T quotient, T denominator, T numerator) {
  using F = Format<T>;
  constexpr T kInfinity = F::Limits::infinity();
  const T below = std::abs(denominator), above = std::abs(numerator);
  T size = std::abs(quotient) < kInfinity ? std::abs(quotient) : kInfinity;
  size = F::Exponent(above) - F::Exponent(below) < -F::kBias - F::kFraction ? 0 : size;
  const bool zero = (above == 0) | (below == kInfinity);
  const bool infinite = (below == 0) | (above == kInfinity);
  size = zero ? 0 : infinite ? kInfinity : size;
  T result = std::copysign(size, std::bit_cast<T>(F::Of(numerator) ^ F::Of(denominator)));
  result = zero & infinite ? -F::Limits::quiet_NaN() : result;
  result = std::isnan(denominator) ? F::Quiet(denominator) : result;
  return std::isnan(numerator) ? F::Quiet(numerator) : result;
}

// The bit of v_cmp_class's mask that `x` falls under.
template <class T>
u32 Class(T x, T least_normal) {
  const T size = std::abs(x);
  const int rank = (size != 0) + (size >= least_normal) + (size == INFINITY);
  if (std::isnan(x)) return Format<T>::Signals(x) ? 0 : 1;
  return std::signbit(x) ? 5 - rank : 6 + rank;
}

// Adds `stem` for f32 and f16, or for f64. In `types`, F stands for that type.
template <class T>
void AddForms(LaneTable& t, const std::string& stem, std::string_view types, LaneLoop loop,
              u32 traits = 0, u32 immediate = 0) {
  for (const char type : std::string_view(sizeof(T) == 4 ? "fh" : "d")) {
    std::string form = stem + (type == 'f' ? "_f32:" : type == 'h' ? "_f16:" : "_f64:");
    for (const char letter : types) form += letter == 'F' ? type : letter;
    t.Add(form, loop, type == 'h' ? traits : traits & ~kKeepsOtherHalf, immediate);
    t.Add("pk_" + form, loop, traits, immediate);
  }
}

template <class T>
void AddCommon(LaneTable& t) {
  const auto add = [&](const std::string& stem, std::string_view types, LaneLoop loop,
                       u32 traits = 0) { AddForms<T>(t, stem, types, loop, traits); };
  add("add", "FFF", Each([](T a, T b) { return a + b; }));
  add("mul", "FFF", Each([](T a, T b) { return a * b; }));
  const LaneLoop fma = Each([](T a, T b, T c) { return std::fma(a, b, c); });
  add("fma", "FFFF", fma);
  add("fmac", "FFFF", fma, kReadsResult);
  add("min", "FFF", Each([](T a, T b, Context x) { return Extreme<true>(a, b, x.mode); }));
  add("max", "FFF", Each([](T a, T b, Context x) { return Extreme<false>(a, b, x.mode); }));
  add("trunc", "FF", Each([](T a) { return std::trunc(a); }));
  add("ceil", "FF", Each([](T a) { return std::ceil(a); }));
  add("floor", "FF", Each([](T a) { return std::floor(a); }));
  add("rndne", "FF", Each([](T a) { return std::nearbyint(a); }));
  add("fract", "FF",
      Each([](T a) { return Fraction<T>(a, 1 - std::numeric_limits<T>::epsilon() / 2); }));
  add("ldexp", "FFu", Each([](T a, i32 by) { return std::ldexp(a, by); }));
  add("frexp_mant", "FF", Each([](T a) {
        int exponent = 0;
        return std::frexp(a, &exponent);
      }));
  t.Add(sizeof(T) == 4 ? "frexp_exp_i32_f32:uf frexp_exp_i16_f16:sh" : "frexp_exp_i32_f64:ud",
        Each([](T a) { return std::isfinite(a) && a != 0 ? std::ilogb(a) + 1 : 0; }));
  add("div_scale", "FFFF", Each([](T a, T b, T c) { return DivideScale(a, b, c); }), kWritesFlags);
  using Wider = std::conditional_t<sizeof(T) == 4, double, long double>;
  add("div_fmas", "FFFFm",
      Each([](T a, T b, T c, u32 scaled) { return DivideFma<T, Wider>(a, b, c, scaled); }),
      kReadsVcc | kSeesSubnormals);
  add("div_fixup", "FFFF", Each([](T a, T b, T c) { return DivideFixup(a, b, c); }),
      kKeepsOtherHalf);

  // A relation has a bit for each of less, equal, greater and unordered.
  const LaneLoop compare = Each([](T a, T b, Context x) {
    return ((a < b ? 1 : a == b ? 2 : a > b ? 4 : 8) & x.immediate) != 0;
  });
  u32 relation = 0;
  for (const std::string name : {"f", "lt", "eq", "le", "gt", "lg", "ge", "o", "u", "nge", "nlg",
                                 "ngt", "nle", "neq", "nlt", "tru"}) {
    AddForms<T>(t, "cmp_" + name, "mFF", compare, 0, relation);
    AddForms<T>(t, "cmpx_" + name, "mFF", compare, kWritesExec, relation++);
  }
  add("cmp_class", "mFu", Each([](T a, u32 mask) {
        return (mask >> Class(a, std::numeric_limits<T>::min()) & 1) != 0;
      }),
      kSeesSubnormals);
}

void AddSingle(LaneTable& t) {
  const auto add = [&](const std::string& stem, std::string_view types, LaneLoop loop,
                       u32 traits = 0) { AddForms<float>(t, stem, types, loop, traits); };
  add("sub", "FFF", Each([](float a, float b) { return a - b; }));
  add("subrev", "FFF", Each([](float a, float b) { return b - a; }));
  t.Add("mul_legacy_f32:fff", Each([](float a, float b) { return a == 0 || b == 0 ? 0 : a * b; }));
  const LaneLoop fma = t.Find("v_fma_f32")->loop;
  t.Add("fmamk_f32:ffff fmaak_f32:ffff", fma);
  t.Add("fma_mix_f32:ffff", fma, kMixed);
  t.Add("fma_mixlo_f16:hfff", fma, kMixed | kKeepsOtherHalf);
  t.Add("fma_mixhi_f16:hfff", fma, kMixed | kWritesHighHalf);
  add("min3", "FFFF",
      Each([](float a, float b, float c, Context x) { return Extreme3<true>(a, b, c, x.mode); }),
      kKeepsOtherHalf);
  add("max3", "FFFF",
      Each([](float a, float b, float c, Context x) { return Extreme3<false>(a, b, c, x.mode); }),
      kKeepsOtherHalf);
  add("med3", "FFFF",
      Each([](float a, float b, float c, Context x) { return Median(a, b, c, x.mode); }),
      kKeepsOtherHalf);
  add("minimum3", "FFFF",
      Each([](float a, float b, float c) { return ExtremeOrNan<true>(a, b, c); }));
  add("maximum3", "FFFF",
      Each([](float a, float b, float c) { return ExtremeOrNan<false>(a, b, c); }));

  // These flush f32 subnormals in every mode.
  const LaneLoop reciprocal = Each([](float a) { return Flush(1 / Flush(a)); });
  add("rcp", "FF", reciprocal);
  add("rcp_iflag", "FF", reciprocal);
  add("sqrt", "FF", Each([](float a) { return std::sqrt(Flush(a)); }));
  add("rsq", "FF",
      Each([](float a) { return static_cast<float>(1 / std::sqrt(double{Flush(a)})); }));
  add("exp", "FF", Each([](float a) { return Flush(std::exp2(a)); }));
  add("log", "FF", Each([](float a) { return std::log2(Flush(a)); }));
  add("sin", "FF", Each([](float a) { return static_cast<float>(std::sin(Turns(a))); }));
  add("cos", "FF", Each([](float a) { return static_cast<float>(std::cos(Turns(a))); }));
}

// Where a half needs more than the f32 operation and a rounding.
void AddHalf(LaneTable& t) {
  const LaneLoop fma = Each([](float a, float b, float c) { return FmaForHalf(a, b, c); });
  t.Add("fma_f16:hhhh pk_fma_f16:hhhh", fma, kKeepsOtherHalf);
  t.Add("fma_legacy_f16:hhhh", fma);
  t.Add("pk_fmac_f16:hhhh", fma, kReadsResult);
  t.Add("div_fixup_legacy_f16:hhhh", t.Find("v_div_fixup_f16")->loop);
  t.Add("ldexp_f16:hhs", t.Find("v_ldexp_f32")->loop);
  t.Add("fract_f16:hh", Each([](float a) { return Fraction(a, 1 - 0x1p-11F); }));
  t.Add("cmp_class_f16:mhu",
        Each([](float a, u32 mask) { return (mask >> Class(a, 0x1p-14F) & 1) != 0; }));
  const LaneLoop dot = Each([](u32 a, u32 b, float c) {
    return static_cast<float>(double{FromHalf(a)} * FromHalf(b) +
                              double{FromHalf(a >> 16)} * FromHalf(b >> 16) + c);
  });
  t.Add("dot2_f32_f16:fxxf", dot);
  t.Add("dot2c_f32_f16:fxxf", dot, kReadsResult);
  const LaneLoop brain_dot = Each([](u32 a, u32 b, float c) {
    return static_cast<float>(double{FromBrainFloat(a)} * FromBrainFloat(b) +
                              double{FromBrainFloat(a >> 16)} * FromBrainFloat(b >> 16) + c);
  });
  t.Add("dot2_f32_bf16:fxxf", brain_dot);
  t.Add("dot2c_f32_bf16:fxxf", brain_dot, kReadsResult);
}

}  // namespace

void AddFloatOperations(LaneTable& table) {
  AddCommon<float>(table);
  AddCommon<double>(table);
  AddSingle(table);
  AddHalf(table);
  table.Add("rcp_f64:dd", Each([](double a) { return Estimate(1 / a); }));
  table.Add("sqrt_f64:dd", Each([](double a) { return Estimate(std::sqrt(a)); }));
  table.Add("rsq_f64:dd", Each([](double a) { return Estimate(1 / std::sqrt(a)); }));
}

}  // namespace isa
