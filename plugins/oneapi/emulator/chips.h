// The GPUs that the stand-in can pose as, with the answers that Intel's driver gives for them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "standin.h"

namespace standin {

struct Chip {
  std::string_view key;
  const char* name;
  uint32_t device_id, ip_major, ip_minor, cores, simd_width, local_memory;
  bool has_float64, has_dpas, is_integrated;
};

inline const Chip& TheChip() {
  static constexpr std::array<Chip, 3> kChips{{
      {"b70", "Arc Pro B70", 0xe223, 20, 2, 32, 16, kLocalMemory, true, true, false},
      {"a770", "Arc A770", 0x56a0, 12, 55, 32, 8, 64 << 10, false, true, false},
      {"iris_xe", "Iris Xe", 0x9a49, 12, 0, 6, 8, 64 << 10, false, false, true},
  }};
  const char* key = std::getenv("STANDIN_CHIP");
  const auto* chip = std::ranges::find(kChips, key != nullptr ? key : "b70", &Chip::key);
  if (chip != kChips.end()) return *chip;
  std::fprintf(stderr, "STANDIN_CHIP must be b70, a770 or iris_xe, not %s\n", key);
  std::abort();
}

}  // namespace standin
