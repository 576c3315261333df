// The matrix instructions. They ignore EXEC.
//
// With sides of n, lane l holds row l % n of A and column l % n of B, for the (l / n)th run of K.
// The order and width of the hardware's additions are not published. Here the products are summed
// first, and then added to C.
#include <cstdio>

#include "floats.h"
#include "syntax.h"

namespace isa {
namespace {

constexpr int kMaxElements = 2048;  // Of A or B.

enum class Element : u8 { kF64, kF32, kXf32, kF16, kBf16, kI8, kMinifloat };

struct Factor {
  Operand registers;
  Element element = Element::kMinifloat;
  const Minifloat* format = nullptr;
  Operand scales;
  u32 scale_byte = 0;
};

// Element `at` of every lane.
template <class T>
void Unpack(const Wave& wave, const Factor& factor, int at, T* to) {
  const Lanes* words = &wave.v[factor.registers.index];
  const auto fill = [&](auto value) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<T>(value(lane));
  };
  switch (factor.element) {
    case Element::kF64:
      return fill(
          [&](int l) { return std::bit_cast<double>(u64{words[1][l]} << 32 | words[0][l]); });
    case Element::kF32:
      return fill([&](int l) { return AsFloat(words[at][l]); });
    case Element::kXf32:
      return fill([&](int l) { return AsFloat(words[at][l] & 0xffffe000); });
    case Element::kBf16:
      return fill([&](int l) { return FromBrainFloat(words[at / 2][l] >> at % 2 * 16); });
    case Element::kI8:
      return fill(
          [&](int l) { return static_cast<i32>(words[at / 4][l] << (24 - at % 4 * 8)) >> 24; });
    case Element::kF16: {
      Lanes halves;
      for (int l = 0; l < kLanes; ++l) halves[l] = words[at / 2][l] >> at % 2 * 16;
      FromHalves(halves.data(), halves.data(), kLanes);
      return fill([&](int l) { return AsFloat(halves[l]); });
    }
    case Element::kMinifloat: {
      const int first = at * factor.format->bits(), last = first + factor.format->bits() - 1;
      const Lanes &low = words[first / 32], &high = words[last / 32];
      return fill([&](int l) {
        return factor.format->Decode((u64{high[l]} << 32 | low[l]) >> first % 32);
      });
    }
  }
}

// T is the type in which products are summed.
template <class T, int kSide>
struct Product {
  static constexpr int kRuns = kLanes / kSide;

  Operand result, addend;
  Factor a, b;
  int depth;

  // Lays a factor out as [k][row or column].
  void Gather(const Wave& wave, const Factor& factor, T* to) const {
    const int each = depth / kRuns;
    // A lane's 32 eight-bit elements are two runs of 16, half of K apart.
    const int run = each == 32 && factor.format->bits() == 8 ? 16 : each;
    std::array<T, kLanes> values, scales;
    for (int at = 0; at < each; ++at) {
      Unpack(wave, factor, at, values.data());
      for (int group = 0; group < kRuns; ++group) {
        const int k = (at / run * kRuns + group) * run + at % run;
        std::memcpy(to + k * kSide, &values[group * kSide], sizeof(T) * kSide);
      }
    }
    if (factor.scales.kind == Operand::kOff) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      const u32 word = factor.scales.kind == Operand::kVector ? wave.v[factor.scales.index][lane]
                                                              : wave.Get(factor.scales);
      scales[lane] = static_cast<T>(ScaleOf(word >> factor.scale_byte * 8 & 0xff));
    }
    for (int k = 0; k < depth; ++k) {
      for (int at = 0; at < kSide; ++at) to[k * kSide + at] *= scales[k / 32 * kSide + at];
    }
  }

  void Multiply(const T* left, const T* right, T* sums) const {
    using Vector [[gnu::vector_size(32)]] = T;
    constexpr int kWidth = 32 / sizeof(T);
    for (int row = 0; row < kSide; row += 4) {
      for (int column = 0; column < kSide; column += 2 * kWidth) {
        Vector tile[8] = {};
        for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
          for (int at = 0; at < 8; ++at) {
            Vector columns;
            std::memcpy(&columns, right + k * kSide + column + at % 2 * kWidth, sizeof columns);
            tile[at] += left[k * kSide + row + at / 2] * columns;
          }
        }
#pragma GCC unroll 8
        for (int at = 0; at < 8; ++at) {
          Write(sums + (row + at / 2) * kSide + column + at % 2 * kWidth, tile[at]);
        }
      }
    }
  }

  void Accumulate(Wave& wave, const T* sums) const {
    std::array<Lanes, 16> words;
    for (int at = 0; at < result.count; ++at) {
      if (addend.kind == Operand::kVector) {
        words[at] = wave.v[addend.index + at];
      } else {
        words[at].fill(addend.value >> (a.element == Element::kF64 ? at % 2 * 32 : 0));
      }
    }
    if (a.element == Element::kF64) {
      for (int at = 0; at < 4 * kLanes; ++at) {
        u32 &low = words[at / kLanes * 2][at % kLanes],
            &high = words[at / kLanes * 2 + 1][at % kLanes];
        const auto sum =
            std::bit_cast<u64>(std::bit_cast<double>(u64{high} << 32 | low) + sums[at]);
        low = sum;
        high = sum >> 32;
      }
    } else {
      for (int at = 0; at < result.count * kRuns; ++at) {
        const int word = at / kRuns, group = at % kRuns;
        const T* row = sums + ((word / 4 * kRuns + group) * 4 + word % 4) * kSide;
        u32* to = &words[word][group * kSide];
        if (a.element == Element::kI8) {
          for (int l = 0; l < kSide; ++l) to[l] += static_cast<i32>(row[l]);
        } else {
          for (int l = 0; l < kSide; ++l)
            to[l] = AsBits(static_cast<float>(AsFloat(to[l]) + row[l]));
        }
      }
    }
    std::copy_n(words.begin(), result.count, &wave.v[result.index]);
  }

  void operator()(Wave& wave) const {
    alignas(32) std::array<T, kMaxElements> left, right, sums;
    Gather(wave, a, left.data());
    Gather(wave, b, right.data());
    Multiply(left.data(), right.data(), sums.data());
    Accumulate(wave, sums.data());
  }
};

// Returns false for a type that is not known. `selector` is the modifier that names a small format.
bool SetElement(Syntax& syntax, std::string_view type, const char* selector, Factor& factor) {
  for (const auto& [name, element] : {std::pair{"f64", Element::kF64},
                                      {"f32", Element::kF32},
                                      {"xf32", Element::kXf32},
                                      {"f16", Element::kF16},
                                      {"bf16", Element::kBf16},
                                      {"i8", Element::kI8}}) {
    if (type != name) continue;
    factor.element = element;
    return true;
  }
  if (type == "fp8" || type == "bf8") {
    factor.format = &Minifloat::Byte(syntax.chip, type == "bf8");
  } else if (type == "f8f6f4") {
    const i64 kind = syntax.Number(selector);
    if (kind > Minifloat::kE2M1) throw Fault(std::string("unknown modifier ") + selector);
    factor.format = &Minifloat::Of(static_cast<Minifloat::Kind>(kind));
  }
  return factor.format != nullptr;
}

}  // namespace

Action DecodeMatrix(Syntax& syntax) {
  std::string_view name = syntax.name;
  if (!RemovePrefix(name, "v_mfma_")) return {};
  const bool scaled = RemovePrefix(name, "scale_");
  int side = 0, depth = 0, length = 0;
  if (std::sscanf(std::string(name).c_str(), "%*3s_%dx%*dx%d_%n", &side, &depth, &length) != 2) {
    return {};
  }
  // One type, or one for each factor. The forms with several blocks start with their count.
  const std::string_view types = name.substr(length);
  Factor a, b;
  if (!SetElement(syntax, types.substr(0, types.find('_')), "cbsz", a) ||
      !SetElement(syntax, types.substr(types.find('_') + 1), "blgp", b)) {
    return {};
  }
  const Operand result = syntax.Vector(0);
  a.registers = syntax.Vector(1);
  b.registers = syntax.Vector(2);
  const Operand addend = syntax.Get(3, a.element == Element::kF64 ? kDouble : kFloat);
  if (scaled) {
    const u32 low = syntax.List("op_sel"), high = syntax.List("op_sel_hi", 3);
    a.scales = syntax.Get(4, kNarrowFloats);
    b.scales = syntax.Get(5, kNarrowFloats);
    a.scale_byte = Field(low, 0, 1) | Field(high, 0, 1) << 1;
    b.scale_byte = Field(low, 1, 1) | Field(high, 1, 1) << 1;
  }
  // Scaled elements can lie outside the range of f32.
  if (scaled || a.element == Element::kF64) {
    if (side == 16) return Product<double, 16>{result, addend, a, b, depth};
    return Product<double, 32>{result, addend, a, b, depth};
  }
  if (side == 16) return Product<float, 16>{result, addend, a, b, depth};
  return Product<float, 32>{result, addend, a, b, depth};
}

}  // namespace isa
