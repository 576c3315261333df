#include <doctest/doctest.h>
#include <algorithm>
#include <numeric>
#include <random>

#include "base/digest.h"
#include "base/strided_copy.h"
#include "fails_with.h"

namespace tenon::testing {
namespace {

TEST_CASE("digest is BLAKE2b") {
  // From Python's hashlib.blake2b(b"a" * size, digest_size=32).
  const auto digest = [](size_t size) { return Digest(std::string(size, 'a')); };
  CHECK(digest(0) == "0e5751c026e543b2e8ab2eb06099daa1d1e5df47778f7787faab45cdf12fe3a8");
  CHECK(digest(128) == "ae2aa48507885c4c950fb809b2076f959cde9f8ea6da260d9a3587df33dac450");
  CHECK(digest(129) == "2f64744a6de0d2c0b56e64cf6e29a5aaa255010d415d51c75ccc82f73dccd865");
  CHECK(digest(1000) == "e00b0ddbf1e2cdaf5c898e1a5e8826ea3a2c339bcf2a478da2e5fca9ff126672");
  CHECK(Digest("The quick brown fox jumps over the lazy dog, and the lazy dog sleeps on until the "
               "quick brown fox has jumped over it many more times.") ==
        "d55ca9533089eeae2341a2087fffd57220a62239638b02bcd05334046fd18395");
}

TEST_CASE("sizes are checked") {
  const ElementType& element = ElementType::Named("float32");
  const auto size = [&](const std::vector<int64_t>& dims) {
    return ArrayType(element, dims).bytes();
  };
  CHECK(size({}) == 4);
  CHECK(size({int64_t{1} << 31, 3}) == size_t{12} << 31U);
  CHECK(size({INT64_MAX, INT64_MAX, 0}) == 0);
  CHECK_FAILS(kResourceExhausted, "too large", size({int64_t{1} << 32, int64_t{1} << 32}));
  CHECK_FAILS(kInvalidArgument, "float32[0,-1] has a negative", size({0, -1}));
  CHECK_FAILS(kUnimplemented, "float7", ElementType::Named("float7"));
}

TEST_CASE("strided copy reads any view") {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const char* names[] = {"int8", "int16", "int32", "int64", "complex128"};
    const ElementType& element = ElementType::Named(names[random() % 5]);
    std::vector<int64_t> dims(random() % 5);
    for (int64_t& dim : dims) dim = 1 + (random() % (dims.size() > 2 ? 5 : 50));
    const ArrayType type(element, dims);
    std::vector<int64_t> order(dims.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (round % 2 == 0) std::ranges::shuffle(order, random);

    std::vector<int64_t> strides = type.Strides(order);
    int64_t start = 0;
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      const int factors[] = {1, 1, 1, -1, 0};
      strides[axis] *= factors[random() % 5];
      if (strides[axis] < 0) start -= strides[axis] * (dims[axis] - 1);
    }
    std::vector<std::byte> from(type.bytes());
    for (std::byte& byte : from) byte = static_cast<std::byte>(random());
    std::vector<std::byte> to(type.bytes());
    StridedCopy(type, to.data(), type.Strides(), from.data() + start, strides);

    for (size_t i = 0; i < to.size(); ++i) {
      int64_t source = start + static_cast<int64_t>(i % element.bytes());
      auto rest = static_cast<int64_t>(i / element.bytes());
      for (size_t axis = dims.size(); axis-- > 0; rest /= dims[axis]) {
        source += rest % dims[axis] * strides[axis];
      }
      CHECK(to[i] == from[source]);
    }
  }
}

}  // namespace
}  // namespace tenon::testing
