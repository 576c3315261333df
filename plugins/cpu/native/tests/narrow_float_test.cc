#include "narrow_float.h"

#include <doctest/doctest.h>
#include <cmath>

namespace tenon::cpu {
namespace {

template <FloatFormat Format>
double ValueOf(uint64_t bits) {
  const int field = static_cast<int>(bits >> Format.fraction_bits);
  const uint64_t fraction = bits % Format.implicit_one();
  return std::ldexp(field == 0 ? fraction : fraction + Format.implicit_one(),
                    std::max(field, 1) - Format.bias() - Format.fraction_bits);
}

template <FloatFormat Format, FloatFormat Wide, typename Float, typename Bits>
void EveryValueAndEveryTieConverts() {
  const auto narrow = [](Float x) { return ConvertFloat<Wide, Format>(std::bit_cast<Bits>(x)); };
  const auto widen = [](uint64_t bits) {
    return std::bit_cast<Float>(static_cast<Bits>(ConvertFloat<Format, Wide>(bits)));
  };
  for (uint64_t bits = 0; bits < Format.infinity(); ++bits) {
    const auto value = static_cast<Float>(ValueOf<Format>(bits));
    const auto tie = static_cast<Float>((ValueOf<Format>(bits) + ValueOf<Format>(bits + 1)) / 2);
    CHECK(widen(bits) == value);
    CHECK(widen(bits | 0x8000) == -value);
    CHECK(narrow(value) == bits);
    CHECK(narrow(-value) == (bits | 0x8000));
    CHECK(narrow(tie) == bits + bits % 2);
    CHECK(narrow(std::nextafter(tie, Float{0})) == bits);
    CHECK(narrow(std::nextafter(tie, 2 * tie)) == bits + 1);
  }
  using Limits = std::numeric_limits<Float>;
  CHECK(narrow(Limits::denorm_min()) == 0);
  CHECK(narrow(Limits::max()) == Format.infinity());
  CHECK(widen(narrow(Limits::infinity())) == Limits::infinity());
  CHECK(std::isnan(widen(ConvertFloat<Wide, Format>(Wide.infinity() + 1))));
}

TEST_CASE("every value and every tie converts") {
  EveryValueAndEveryTieConverts<kHalf, kSingle, float, uint32_t>();
  EveryValueAndEveryTieConverts<kHalf, kDouble, double, uint64_t>();
  EveryValueAndEveryTieConverts<kBfloat, kSingle, float, uint32_t>();
  EveryValueAndEveryTieConverts<kBfloat, kDouble, double, uint64_t>();
}

}  // namespace
}  // namespace tenon::cpu
