// Lanewise conversions between types.
#include <limits>

#include "floats.h"
#include "lanewise.h"
#include "wave.h"

namespace isa {
namespace {

// Truncates and saturates. A NaN gives 0.
template <class Integer>
auto ToInteger(double x) {
  using Limits = std::numeric_limits<Integer>;
  using Result = std::conditional_t<Limits::is_signed, i32, u32>;
  return static_cast<Result>(std::isnan(x) ? 0
                                           : std::clamp<double>(x, Limits::min(), Limits::max()));
}

u32 Pack(u32 low, u32 high) { return (low & 0xffff) | high << 16; }
u64 PackFloats(double low, double high) {
  return u64{AsBits(static_cast<float>(high))} << 32 | AsBits(static_cast<float>(low));
}

u32 WithByte(u32 word, u32 place, u32 byte) {
  return (word & ~(0xffU << place * 8)) | byte << place * 8;
}

// The scaled conversions use only the exponent of their scale.
double Scale(u32 bits) { return ScaleOf(Field(bits, 23, 8)); }

void AddWide(LaneTable& t) {
  const LaneLoop same = Each([](u32 a) { return a; });
  t.Add("cvt_f16_f32:hf cvt_f32_f16:fh cvt_f32_bf16:fb", same);
  t.Add("cvt_f32_f64:fd", Each([](double a) { return static_cast<float>(a); }));
  t.Add("cvt_f64_f32:df", Each([](float a) { return double{a}; }));
  t.Add("cvt_f32_i32:fu cvt_f16_i16:hs cvt_f16_u16:hw",
        Each([](i32 a) { return static_cast<float>(a); }));
  t.Add("cvt_f32_u32:fu", Each([](u32 a) { return static_cast<float>(a); }));
  t.Add("cvt_f64_i32:du", Each([](i32 a) { return static_cast<double>(a); }));
  t.Add("cvt_f64_u32:du", Each([](u32 a) { return static_cast<double>(a); }));
  t.Add("cvt_i32_f32:uf", Each([](float a) { return ToInteger<i32>(a); }));
  t.Add("cvt_u32_f32:uf", Each([](float a) { return ToInteger<u32>(a); }));
  t.Add("cvt_i32_f64:ud", Each([](double a) { return ToInteger<i32>(a); }));
  t.Add("cvt_u32_f64:ud", Each([](double a) { return ToInteger<u32>(a); }));
  t.Add("cvt_i16_f16:sh", Each([](float a) { return ToInteger<int16_t>(a); }));
  t.Add("cvt_u16_f16:wh", Each([](float a) { return ToInteger<u16>(a); }));
  t.Add("cvt_flr_i32_f32:uf", Each([](float a) { return ToInteger<i32>(std::floor(a)); }));
  t.Add("cvt_rpi_i32_f32:uf", Each([](float a) { return ToInteger<i32>(std::floor(a + 0.5)); }));
  const LaneLoop from_byte = Each([](u32 a, Context x) {
    return static_cast<float>(static_cast<i32>(a >> x.immediate & 0xff));
  });
  for (u32 byte = 0; byte < 4; ++byte) {
    t.Add("cvt_f32_ubyte" + std::to_string(byte) + ":fu", from_byte, 0, byte * 8);
  }
}

void AddPacking(LaneTable& t) {
  t.Add("pack_b32_f16:uhh cvt_pk_f16_f32:uff",
        Each([](float a, float b) { return Pack(ToHalf(a), ToHalf(b)); }));
  t.Add("cvt_pkrtz_f16_f32:uff", Each([](float a, float b) {
          return Pack(_cvtss_sh(a, _MM_FROUND_TO_ZERO), _cvtss_sh(b, _MM_FROUND_TO_ZERO));
        }));
  t.Add("cvt_pk_bf16_f32:uff",
        Each([](float a, float b) { return Pack(ToBrainFloat(a), ToBrainFloat(b)); }));
  t.Add("cvt_pk_u16_u32:uuu",
        Each([](u32 a, u32 b) { return Pack(std::min(a, 0xffffU), std::min(b, 0xffffU)); }));
  t.Add("cvt_pk_i16_i32:uuu", Each([](i32 a, i32 b) {
          return Pack(std::clamp(a, -0x8000, 0x7fff), std::clamp(b, -0x8000, 0x7fff));
        }));
  t.Add("sat_pk_u8_i16:wu", Each([](i32 a) {
          return std::clamp(a << 16 >> 16, 0, 255) | std::clamp(a >> 16, 0, 255) << 8;
        }));
  const LaneLoop shift_and_pack = Each([](i32 a, i32 b, u32 by, Context x) {
    const i32 least = -static_cast<i32>(x.immediate);
    const auto byte = [&](i32 value) {
      return std::clamp(value >> by % 32, least, least + 255) & 255;
    };
    return byte(a) | byte(b) << 8;
  });
  t.Add("ashr_pk_i8_i32:wuuu", shift_and_pack, kKeepsOtherHalf, 128);
  t.Add("ashr_pk_u8_i32:wuuu", shift_and_pack, kKeepsOtherHalf, 0);
}

template <bool kBf8>
float FromByte(u32 code, const Context& x) {
  return Minifloat::Byte(x.chip, kBf8).Decode(code);
}

template <bool kBf8>
u32 ToBytes(double low, double high, const Context& x) {
  const Minifloat& format = Minifloat::Byte(x.chip, kBf8);
  const bool saturate = (x.mode & kSaturates) != 0;
  return format.Encode(low, saturate) | format.Encode(high, saturate) << 8;
}

template <bool kBf8>
void AddEightBit(LaneTable& t) {
  const std::string name = kBf8 ? "bf8" : "fp8";
  t.Add("cvt_f32_" + name + ":fu", Each([](u32 a, Context x) { return FromByte<kBf8>(a, x); }));
  t.Add("cvt_pk_f32_" + name + ":Uw", Each([](u32 a, Context x) {
          return PackFloats(FromByte<kBf8>(a, x), FromByte<kBf8>(a >> 8, x));
        }));
  t.Add("cvt_pk_" + name + "_f32:wff",
        Each([](float a, float b, Context x) { return ToBytes<kBf8>(a, b, x); }), kKeepsOtherHalf);
  t.Add("cvt_scalef32_pk_" + name + "_f32:wffu", Each([](float a, float b, u32 scale, Context x) {
          return ToBytes<kBf8>(a / Scale(scale), b / Scale(scale), x);
        }),
        kKeepsOtherHalf);
  t.Add("cvt_scalef32_f32_" + name + ":fuu", Each([](u32 a, u32 scale, Context x) {
          return static_cast<float>(FromByte<kBf8>(a >> x.immediate % 4 * 8, x) * Scale(scale));
        }),
        kOwnsOpSel);
}

// Adds the scaled conversions of a pair to f32, f16 and bf16. `Pair` gives it as two f32.
template <u64 Pair(u32, u32, const Context&)>
void AddScaledPairs(LaneTable& t, const std::string& name) {
  t.Add("cvt_scalef32_pk_f32_" + name + ":Uuu",
        Each([](u32 a, u32 scale, Context x) { return Pair(a, scale, x); }), kOwnsOpSel);
  t.Add("cvt_scalef32_pk_f16_" + name + ":uuu", Each([](u32 a, u32 scale, Context x) {
          const u64 pair = Pair(a, scale, x);
          return Pack(ToHalf(AsFloat(pair)), ToHalf(AsFloat(pair >> 32)));
        }),
        kOwnsOpSel);
  t.Add("cvt_scalef32_pk_bf16_" + name + ":uuu", Each([](u32 a, u32 scale, Context x) {
          const u64 pair = Pair(a, scale, x);
          return Pack(ToBrainFloat(AsFloat(pair)), ToBrainFloat(AsFloat(pair >> 32)));
        }),
        kOwnsOpSel);
}

template <bool kBf8>
u64 ScaledBytes(u32 word, u32 scale, const Context& x) {
  word >>= x.immediate % 2 * 16;
  return PackFloats(FromByte<kBf8>(word, x) * Scale(scale),
                    FromByte<kBf8>(word >> 8, x) * Scale(scale));
}

u64 ScaledNibbles(u32 word, u32 scale, const Context& x) {
  const Minifloat& format = Minifloat::Of(Minifloat::kE2M1);
  word >>= x.immediate % 4 * 8;
  return PackFloats(format.Decode(word) * Scale(scale), format.Decode(word >> 4) * Scale(scale));
}

u32 ToNibbles(double low, double high, u32 scale, u32 old, const Context& x) {
  const Minifloat& format = Minifloat::Of(Minifloat::kE2M1);
  const u32 byte =
      format.Encode(low / Scale(scale), true) | format.Encode(high / Scale(scale), true) << 4;
  return WithByte(old, x.immediate / 4, byte);
}

void AddFourBit(LaneTable& t) {
  constexpr u32 kTraits = kOwnsOpSel | kReadsResult;
  t.Add("cvt_scalef32_pk_fp4_f32:uffuu", Each([](float a, float b, u32 scale, u32 old, Context x) {
          return ToNibbles(a, b, scale, old, x);
        }),
        kTraits);
  t.Add("cvt_scalef32_pk_fp4_f16:uxuu", Each([](u32 a, u32 scale, u32 old, Context x) {
          return ToNibbles(FromHalf(a), FromHalf(a >> 16), scale, old, x);
        }),
        kTraits);
  t.Add("cvt_scalef32_pk_fp4_bf16:uxuu", Each([](u32 a, u32 scale, u32 old, Context x) {
          return ToNibbles(FromBrainFloat(a), FromBrainFloat(a >> 16), scale, old, x);
        }),
        kTraits);
}

}  // namespace

void AddConversions(LaneTable& table) {
  AddWide(table);
  AddPacking(table);
  AddEightBit<false>(table);
  AddEightBit<true>(table);
  AddFourBit(table);
  AddScaledPairs<ScaledBytes<false>>(table, "fp8");
  AddScaledPairs<ScaledBytes<true>>(table, "bf8");
  AddScaledPairs<ScaledNibbles>(table, "fp4");
}

}  // namespace isa
