#include "sort.h"

#include <doctest/doctest.h>
#include <algorithm>
#include <bit>
#include <memory>
#include <numeric>
#include <random>

namespace tenon::cpu {
namespace {

constexpr int kPatterns = 10;

template <typename Key>
std::vector<Key> MakeKeys(size_t n, int pattern, std::mt19937_64& random) {
  constexpr int kBits = 8 * sizeof(Key);
  constexpr Key kSign = Key{1} << (kBits - 1);
  std::normal_distribution<std::conditional_t<kBits == 32, float, double>> normal;
  const Key mask = random() & random();
  const Key narrow = ~Key{0} >> (random() % kBits);
  const auto draw = [&](size_t i) -> Key {
    switch (pattern) {
      case 0:
        return random();
      case 1: {
        const auto bits = std::bit_cast<Key>(normal(random));
        return (bits & kSign) != 0 ? ~bits : bits | kSign;
      }
      case 2:
        return random() & mask;
      case 3:
        return kSign - narrow / 2 + (random() & narrow);
      case 4:
        return random() % 3 - 1;  // both extremes
      case 5:
        return n - i;
      case 6:
        return i / 3;
      case 7:
        return static_cast<Key>(random()) >> (random() % kBits);
      case 8:
        return i == n / 2 ? ~Key{0} : random() % 1000;  // one outlier hides the rest
      default:
        return (random() % 2 * kSign) | random() % 5;  // the middle digits are constant
    }
  };
  std::vector<Key> keys(n);
  for (size_t i = 0; i < n; ++i) keys[i] = draw(i);
  return keys;
}

// Exactly the promised size, so that AddressSanitizer sees any excess.
auto Scratch(bool present, size_t bytes) {
  const auto release = [](void* memory) { operator delete(memory, std::align_val_t{64}); };
  void* memory = present ? operator new(bytes + kCounterBytes, std::align_val_t{64}) : nullptr;
  return std::unique_ptr<void, decltype(release)>(memory, release);
}

template <typename Key>
void CheckRow(const std::vector<Key>& keys, std::mt19937_64& random) {
  constexpr size_t kPair = 2 * (sizeof(Key) + 4);
  const size_t n = keys.size();
  const auto length = static_cast<int64_t>(n);
  std::vector<int32_t> expected(n);
  std::iota(expected.begin(), expected.end(), 0);
  std::ranges::stable_sort(expected, {}, [&](int32_t i) { return keys[i]; });
  std::vector<Key> ascending(n);
  std::ranges::transform(expected, ascending.begin(), [&](int32_t i) { return keys[i]; });

  for (const InstructionSet& set : HostInstructionSets()) {
    const SortRoutines<Key> routines = SortRoutinesFor<Key>(set);
    std::vector<int32_t> order(n, -1);
    routines.argsort(keys.data(), order.data(), length, Scratch(n > 64, n * kPair).get());
    CHECK(order == expected);

    std::vector<Key> sorted(n);
    routines.sort(keys.data(), sorted.data(), length, Scratch(n > 64, n * sizeof(Key)).get());
    CHECK(sorted == ascending);
    sorted = keys;
    routines.sort(sorted.data(), sorted.data(), length, Scratch(n > 64, n * sizeof(Key)).get());
    CHECK(sorted == ascending);

    for (const size_t limit : {size_t{40}, n / 4, n}) {
      const size_t k = random() % (std::min(limit, n) + 1);
      std::vector<int32_t> least(k, -1);
      routines.smallest(keys.data(), least.data(), length, static_cast<int64_t>(k),
                        Scratch(true, std::min(n, 4 * k + 256) * kPair).get());
      CHECK(std::equal(least.begin(), least.end(), expected.begin()));
    }
  }
}

template <typename Key>
void EveryRoutineAgreesWithAStableSort() {
  std::mt19937_64 random(1);
  std::vector<size_t> lengths(140);
  std::iota(lengths.begin(), lengths.end(), 0);
  for (int i = 0; i < 30; ++i) lengths.push_back(140 + random() % 3000);
  lengths.insert(lengths.end(), {50'000, 300'000});
  for (const size_t n : lengths) {
    for (int pattern = 0; pattern < kPatterns; ++pattern) {
      CheckRow(MakeKeys<Key>(n, pattern, random), random);
    }
  }
}

TEST_CASE("every routine agrees with a stable sort") {
  EveryRoutineAgreesWithAStableSort<uint32_t>();
  EveryRoutineAgreesWithAStableSort<uint64_t>();
}

}  // namespace
}  // namespace tenon::cpu
