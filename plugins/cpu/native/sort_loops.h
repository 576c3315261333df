// The inner loops of sorting. They read items from a source, which is a pointer or `Numbered`.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "sort.h"

namespace tenon::cpu::sorting {

// An item is a bare key, or a key with the position that it came from.
#pragma pack(push, 4)
template <typename Key>
struct Indexed {
  Key key;
  int32_t index;
};
#pragma pack(pop)

template <typename Key>
struct Numbered {
  const Key* keys;
  Indexed<Key> operator[](size_t i) const { return {keys[i], static_cast<int32_t>(i)}; }
};

template <typename Item>
auto KeyOf(Item item) {
  if constexpr (std::is_integral_v<Item>) {
    return item;
  } else {
    return item.key;
  }
}

template <typename Source>
using ItemIn = std::remove_cvref_t<decltype(std::declval<Source>()[0])>;
template <typename Source>
using KeyIn = decltype(KeyOf(std::declval<ItemIn<Source>>()));

// An output holds whole items, or their positions alone.
template <typename Out, typename Item>
Out Emit(Item item) {
  if constexpr (std::is_same_v<Out, Item>) {
    return item;
  } else {
    return item.index;
  }
}

template <typename Source, typename Out>
void EmitAll(Source source, size_t n, Out* out) {
  for (size_t i = 0; i < n; ++i) out[i] = Emit<Out>(source[i]);
}

// The short sorts place each item by counting those that go before it. That is quadratic, but no
// branch depends on the data. `out` may be the source.
template <size_t N, typename Source, typename Out>
void SortFew(Source source, Out* out) {
  std::array<ItemIn<Source>, N> items;
  std::array<uint32_t, N> ranks{};
#pragma GCC unroll 8
  for (size_t i = 0; i < N; ++i) {
    items[i] = source[i];
#pragma GCC unroll 8
    for (size_t j = 0; j < i; ++j) {
      const bool inverted = KeyOf(items[i]) < KeyOf(items[j]);
      ranks[j] += inverted ? 1 : 0;
      ranks[i] += inverted ? 0 : 1;
    }
  }
#pragma GCC unroll 8
  for (size_t i = 0; i < N; ++i) out[ranks[i]] = Emit<Out>(items[i]);
}

template <size_t VectorBytes, typename Source, typename Out>
void SortByVectors(Source source, size_t n, Out* out) {
  using Key = KeyIn<Source>;
  using Lane = std::make_signed_t<Key>;  // x86 compares only signed lanes
  using Vector [[gnu::vector_size(VectorBytes)]] = Lane;
  constexpr size_t kLanes = VectorBytes / sizeof(Key);
  constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);

  alignas(VectorBytes) std::array<Lane, kShortRow> ranks;
  alignas(VectorBytes) std::array<Lane, kShortRow + kLanes> keys;
  for (size_t i = 0; i < n; ++i) keys[i] = static_cast<Lane>(KeyOf(source[i]) ^ kSign);
  std::fill_n(&keys[n], kLanes, 0);
  Vector lane_number{};
  for (size_t lane = 0; lane < kLanes; ++lane) lane_number[lane] = lane;

  for (size_t first = 0; first < n; first += kLanes) {
    const size_t last = std::min(first + kLanes, n);
    Vector mine;
    std::memcpy(&mine, &keys[first], sizeof(mine));
    // A true comparison is -1. Earlier items go first unless they are greater.
    Vector rank = lane_number + static_cast<Lane>(first);
#pragma GCC unroll 4
    for (size_t j = 0; j < first; ++j) rank += keys[j] > mine;
    for (size_t j = first; j < last; ++j) {
      const Vector earlier = lane_number > static_cast<Lane>(j - first);
      rank += ((keys[j] > mine) & earlier) - ((keys[j] < mine) & ~earlier);
    }
#pragma GCC unroll 4
    for (size_t j = last; j < n; ++j) rank -= keys[j] < mine;
    std::memcpy(&ranks[first], &rank, sizeof(rank));
  }
  std::array<Out, kShortRow> results;
  EmitAll(source, n, results.data());
  for (size_t i = 0; i < n; ++i) out[ranks[i]] = results[i];
}

template <size_t VectorBytes, typename Source, typename Out>
void SortShort(Source source, size_t n, Out* out) {
  switch (n) {
    case 0:
      return;
    case 1:
      return SortFew<1>(source, out);
    case 2:
      return SortFew<2>(source, out);
    case 3:
      return SortFew<3>(source, out);
    case 4:
      return SortFew<4>(source, out);
    case 5:
      return SortFew<5>(source, out);
    case 6:
      return SortFew<6>(source, out);
    default:
      return SortByVectors<VectorBytes>(source, n, out);
  }
}

template <typename Key>
struct Survey {
  Key min;
  Key max;
  Key varying;  // the bits in which some keys differ
  bool ascending;
};

template <typename Source>
Survey<KeyIn<Source>> SurveyKeys(Source source, size_t n) {
  using Key = KeyIn<Source>;
  const Key first = KeyOf(source[0]);
  Key min = first;
  Key max = first;
  Key varying = 0;
  for (size_t i = 0; i < n; ++i) {
    const Key key = KeyOf(source[i]);
    min = std::min(min, key);
    max = std::max(max, key);
    varying |= key ^ first;
  }
  size_t run = 1;
  while (run < n && KeyOf(source[run - 1]) <= KeyOf(source[run])) ++run;
  return {min, max, varying, run == n};
}

// Some bits of a key's distance from the least key.
template <typename Key>
struct Digit {
  Key min;
  int shift;
  uint32_t mask;

  uint32_t operator()(Key key) const { return static_cast<uint32_t>((key - min) >> shift) & mask; }
};

// Counts `Count` adjacent digits of `width` bits, from `lowest` up, each in its own table.
template <int Count, typename Source>
void CountDigits(Source source, size_t n, Digit<KeyIn<Source>> lowest, int width,
                 uint32_t* counts) {
  const size_t bins = size_t{1} << width;
  std::fill_n(counts, Count * bins, 0);
  for (size_t i = 0; i < n; ++i) {
    auto rest = (KeyOf(source[i]) - lowest.min) >> lowest.shift;
    for (int digit = 0; digit < Count; ++digit, rest >>= width) {
      ++counts[digit * bins + (rest & lowest.mask)];
    }
  }
}

// Moves each item to the next free place of the bin that `bin_of` gives its key.
template <typename Source, typename BinOf, typename Out>
void Scatter(Source source, size_t n, BinOf bin_of, uint32_t* next, Out* out) {
#pragma GCC unroll 4
  for (size_t i = 0; i < n; ++i) {
    const auto item = source[i];
    out[next[bin_of(KeyOf(item))]++] = Emit<Out>(item);
  }
}

// Emits items from `begin` on, and stops at the first that shares its leading bits with the next.
template <typename Item, typename Out>
size_t EmitUntilTie(const Item* items, size_t begin, size_t n, KeyIn<const Item*> min, int shift,
                    Out* out) {
  auto prefix = (KeyOf(items[begin]) - min) >> shift;
  for (size_t i = begin; i + 1 < n; ++i) {
    const auto following = (KeyOf(items[i + 1]) - min) >> shift;
    if (following == prefix) return i;
    out[i] = Emit<Out>(items[i]);
    prefix = following;
  }
  out[n - 1] = Emit<Out>(items[n - 1]);
  return n;
}

inline constexpr size_t kFilterBlock = 16;

struct Progress {
  size_t scanned;
  size_t kept;
};

// Appends the keys below `bound` to `kept`, until the keys end or it may have no room for a block.
template <size_t VectorBytes, typename Key>
Progress KeepBelow(const Key* keys, size_t n, Key bound, Indexed<Key>* kept, size_t capacity,
                   Progress at) {
  using Vector [[gnu::vector_size(VectorBytes)]] = Key;
  const auto block_has_any = [&](const Key* block) {
    decltype(Vector{} < bound) below{};
    for (size_t i = 0; i < kFilterBlock; i += VectorBytes / sizeof(Key)) {
      Vector some;
      std::memcpy(&some, block + i, sizeof(some));
      below |= some < bound;
    }
    std::array<uint64_t, VectorBytes / 8> words;
    std::memcpy(words.data(), &below, sizeof(below));
    uint64_t any = 0;
    for (const uint64_t word : words) any |= word;
    return any != 0;
  };
  while (at.scanned < n && at.kept + kFilterBlock <= capacity) {
    while (at.scanned + kFilterBlock <= n && !block_has_any(keys + at.scanned)) {
      at.scanned += kFilterBlock;
    }
    for (const size_t end = std::min(at.scanned + kFilterBlock, n); at.scanned < end;
         ++at.scanned) {
      const Key key = keys[at.scanned];
      kept[at.kept] = {key, static_cast<int32_t>(at.scanned)};
      at.kept += key < bound ? 1 : 0;
    }
  }
  return at;
}

}  // namespace tenon::cpu::sorting
