// Sorting of one row of unsigned keys. Kernels map other types onto such keys.
#pragma once

#include <cstddef>
#include <cstdint>

#include "instruction_set.h"

namespace tenon::cpu {

// Rows up to this long need no scratch, except in `smallest`.
inline constexpr size_t kShortRow = 64;
inline constexpr size_t kCounterBytes = 65536;

// Scratch is aligned to 64 bytes.
template <typename Key>
struct SortRoutines {
  // The stable ascending permutation. Scratch: 2 * n * (sizeof(Key) + 4) + kCounterBytes.
  void (*argsort)(const Key* keys, int32_t* order, int64_t n, void* scratch);
  // `sorted` may be `keys`. Scratch: n * sizeof(Key) + kCounterBytes.
  void (*sort)(const Key* keys, Key* sorted, int64_t n, void* scratch);
  // The first k entries of that permutation. Scratch: as to argsort min(n, 4 * k + 256) keys.
  void (*smallest)(const Key* keys, int32_t* order, int64_t n, int64_t k, void* scratch);
};

template <typename Key>
SortRoutines<Key> SortRoutinesFor(const InstructionSet& instruction_set);

}  // namespace tenon::cpu
