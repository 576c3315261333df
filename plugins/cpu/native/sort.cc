// A stable radix sort. A row too large for the cache is first split by its leading bits. A row
// that fits takes up to three passes, low digit first, over as many leading bits as tell nearly
// all keys apart; the few runs that still tie are then sorted in the same way.
#include "sort.h"

#include <bit>
#include <numeric>

#include "sort_loops.h"

namespace tenon::cpu {
namespace sorting {
namespace {

// `Run` compiles a loop, and all that it calls, for one instruction set.
struct Baseline {
  static constexpr size_t kVectorBytes = 16;

  template <auto Loop, typename... Arguments>
  [[gnu::flatten, gnu::noinline]] static auto Run(Arguments... arguments) {
    return Loop(arguments...);
  }
};

#ifdef __x86_64__
struct Avx2 {
  static constexpr size_t kVectorBytes = 32;

  template <auto Loop, typename... Arguments>
  [[gnu::flatten, gnu::target("avx2,bmi,bmi2")]] static auto Run(Arguments... arguments) {
    return Loop(arguments...);
  }
};
#endif

constexpr int kMaxPasses = 3;
constexpr int kMinDigitBits = 7;
constexpr int kMaxDigitBits = 11;
constexpr int kSplitBits = 14;
constexpr size_t kSplitParts = 128;
constexpr size_t kCachedBytes = 1 << 20;
static_assert(sizeof(uint32_t) << kSplitBits <= kCounterBytes);

template <typename Key>
struct PartOf {
  Digit<Key> digit;
  const uint32_t* parts;

  uint32_t operator()(Key key) const { return parts[digit(key)]; }
};

template <typename Isa, typename Item, typename Out>
class Sorter {
  using Key = KeyIn<const Item*>;

 public:
  // Each holds n items. `first` is never the source, but `second` may be; `out` may be either.
  struct Buffers {
    Item* first;
    Item* second;
    Out* out;
  };

  explicit Sorter(void* counters) : counts_(static_cast<uint32_t*>(counters)) {}

  template <typename Source>
  static void SortShortRow(Source source, size_t n, Out* out) {
    Isa::template Run<SortShort<Isa::kVectorBytes, Source, Out>>(source, n, out);
  }

  template <typename Source>
  void Sort(Source source, size_t n, Buffers buffers) const {
    if (n <= kShortRow) return SortShortRow(source, n, buffers.out);
    const Survey<Key> survey = Isa::template Run<SurveyKeys<Source>>(source, n);
    if (survey.ascending) return Isa::template Run<EmitAll<Source, Out>>(source, n, buffers.out);
    const Bits bits{survey.min, std::countr_zero(survey.varying),
                    static_cast<int>(std::bit_width(survey.max - survey.min))};
    if (n * sizeof(Item) > kCachedBytes && bits.high - bits.low > kMaxDigitBits) {
      Split(source, n, bits, buffers);
    } else {
      SortByDigits(source, n, bits, buffers);
    }
  }

 private:
  // Distances from `min` differ only in the bits from `low` up to `high`.
  struct Bits {
    Key min;
    int low;
    int high;
  };

  void SortPart(Item* items, Item* spare, Out* out, size_t begin, size_t end) const {
    Sort<const Item*>(items + begin, end - begin, {spare + begin, items + begin, out + begin});
  }

  // Keys made from floats crowd into a few values of their leading bits. So this counts many bins,
  // and joins neighbours into parts of about one size.
  template <typename Source>
  void Split(Source source, size_t n, Bits bits, Buffers buffers) const {
    constexpr uint32_t kBins = 1U << kSplitBits;
    const Digit<Key> digit{bits.min, std::max(bits.high - kSplitBits, bits.low), kBins - 1};
    Count<1>(source, n, digit, kSplitBits);

    // Any two neighbouring parts exceed the goal, which bounds their number.
    const size_t goal = std::max(n / kSplitParts + 1, kCachedBytes / 8 / sizeof(Item));
    std::array<uint32_t, 2 * kSplitParts + 1> next{};
    uint32_t part = 0;
    uint32_t total = 0;
    for (uint32_t bin = 0; bin < kBins; ++bin) {
      const uint32_t count = counts_[bin];
      if (count > 0 && total > next[part] && total - next[part] + count > goal) {
        next[++part] = total;
      }
      total += count;
      counts_[bin] = part;
    }
    Move(source, n, PartOf<Key>{digit, counts_}, next.data(), buffers.first);
    for (uint32_t i = 0; i <= part; ++i) {
      SortPart(buffers.first, buffers.second, buffers.out, i == 0 ? 0 : next[i - 1], next[i]);
    }
  }

  template <typename Source>
  void SortByDigits(Source source, size_t n, Bits bits, Buffers buffers) const {
    const int widest =
        std::clamp(static_cast<int>(std::bit_width(n)) - 1, kMinDigitBits, kMaxDigitBits);
    const int covered = std::min(bits.high - bits.low, kMaxPasses * widest);
    const int passes = (covered + widest - 1) / widest;
    const int width = (covered + passes - 1) / passes;
    const int shift = bits.high - covered;
    const uint32_t bins = 1U << width;
    Digit<Key> digit{bits.min, shift, bins - 1};
    if (passes == 1) Count<1>(source, n, digit, width);
    if (passes == 2) Count<2>(source, n, digit, width);
    if (passes == 3) Count<3>(source, n, digit, width);

    Item* items = nullptr;  // until the first pass, they are in the source
    Item* spare = buffers.first;
    for (int pass = 0; pass < passes; ++pass, digit.shift += width) {
      uint32_t* next = counts_ + static_cast<size_t>(pass) * bins;
      const bool last = pass + 1 == passes;
      // The top digit always varies, so at least one pass runs.
      if (!last && next[0] == n) continue;
      std::exclusive_scan(next, next + bins, next, 0U);
      const auto move_to = [&](auto* to) {
        if (items == nullptr) return Move(source, n, digit, next, to);
        return Move<const Item*>(items, n, digit, next, to);
      };
      if constexpr (!std::is_same_v<Out, Item>) {
        if (last && shift == bits.low) return move_to(buffers.out);
      }
      move_to(spare);
      items = std::exchange(spare, spare == buffers.first ? buffers.second : buffers.first);
    }
    if (shift > bits.low) return SortTies(items, spare, buffers.out, n, bits.min, shift);
    if (static_cast<void*>(items) != buffers.out) {
      Isa::template Run<EmitAll<const Item*, Out>>(items, n, buffers.out);
    }
  }

  void SortTies(Item* items, Item* spare, Out* out, size_t n, Key min, int shift) const {
    const auto prefix = [&](size_t i) { return (KeyOf(items[i]) - min) >> shift; };
    for (size_t end = 0; end < n;) {
      const size_t begin =
          Isa::template Run<EmitUntilTie<Item, Out>>(items, end, n, min, shift, out);
      if (begin == n) return;
      end = begin + 2;
      while (end < n && prefix(end) == prefix(begin)) ++end;
      SortPart(items, spare, out, begin, end);
    }
  }

  template <int Digits, typename Source>
  void Count(Source source, size_t n, Digit<Key> lowest, int width) const {
    Isa::template Run<CountDigits<Digits, Source>>(source, n, lowest, width, counts_);
  }

  template <typename Source, typename BinOf, typename To>
  static void Move(Source source, size_t n, BinOf bin_of, uint32_t* next, To* to) {
    Isa::template Run<Scatter<Source, BinOf, To>>(source, n, bin_of, next, to);
  }

  uint32_t* counts_;
};

template <typename Item>
Item* ItemsIn(void* scratch) {
  return reinterpret_cast<Item*>(static_cast<std::byte*>(scratch) + kCounterBytes);
}

template <typename Isa, typename Key>
void Argsort(const Key* keys, int32_t* order, int64_t length, void* scratch) {
  using Rows = Sorter<Isa, Indexed<Key>, int32_t>;
  const size_t n = length;
  if (n <= kShortRow) return Rows::SortShortRow(Numbered<Key>{keys}, n, order);
  auto* items = ItemsIn<Indexed<Key>>(scratch);
  Rows(scratch).Sort(Numbered<Key>{keys}, n, {items, items + n, order});
}

template <typename Isa, typename Key>
void SortKeys(const Key* keys, Key* sorted, int64_t length, void* scratch) {
  using Rows = Sorter<Isa, Key, Key>;
  const size_t n = length;
  if (n <= kShortRow) return Rows::SortShortRow(keys, n, sorted);
  if (n > std::numeric_limits<uint32_t>::max()) {  // the counters would overflow
    std::memmove(sorted, keys, n * sizeof(Key));
    return std::sort(sorted, sorted + n);
  }
  Key* first = sorted;
  Key* second = ItemsIn<Key>(scratch);
  if (keys == sorted) std::swap(first, second);
  Rows(scratch).Sort(keys, n, {first, second, sorted});
}

// Keeps the keys that beat the kth best so far, and sorts them whenever the buffer fills.
template <typename Isa, typename Key>
void Smallest(const Key* keys, int32_t* order, int64_t length, int64_t wanted, void* scratch) {
  using Item = Indexed<Key>;
  const size_t n = length;
  const size_t k = std::min(wanted, length);
  if (k == 0) return;
  const size_t capacity = std::min(n, k <= kShortRow / 4 ? kShortRow : 2 * k + 2 * kShortRow);
  Item* kept = ItemsIn<Item>(scratch);
  const Sorter<Isa, Item, Item> sorter(scratch);
  // The first sort is only to find a bound, so it takes few keys unless it can take them all.
  const size_t sample = capacity == n ? n : k + kFilterBlock;
  sorter.Sort(Numbered<Key>{keys}, sample, {kept, kept + capacity, kept});
  for (Progress at{sample, k}; at.scanned < n; at.kept = k) {
    at = Isa::template Run<KeepBelow<Isa::kVectorBytes, Key>>(keys, n, KeyOf(kept[k - 1]), kept,
                                                              capacity, at);
    sorter.template Sort<const Item*>(kept, at.kept, {kept + capacity, kept, kept});
  }
  EmitAll(kept, k, order);
}

template <typename Isa, typename Key>
constexpr SortRoutines<Key> kRoutines{Argsort<Isa, Key>, SortKeys<Isa, Key>, Smallest<Isa, Key>};

}  // namespace
}  // namespace sorting

template <typename Key>
SortRoutines<Key> SortRoutinesFor([[maybe_unused]] const InstructionSet& instruction_set) {
#ifdef __x86_64__
  if (instruction_set.name != "baseline") return sorting::kRoutines<sorting::Avx2, Key>;
#endif
  return sorting::kRoutines<sorting::Baseline, Key>;
}

template SortRoutines<uint32_t> SortRoutinesFor(const InstructionSet&);
template SortRoutines<uint64_t> SortRoutinesFor(const InstructionSet&);

}  // namespace tenon::cpu
