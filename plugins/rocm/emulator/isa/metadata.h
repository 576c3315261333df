// A code object's metadata note, which is MessagePack.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "basics.h"

namespace isa {

struct Metadata {
  // Consumes one value from the front of `bytes`.
  static Metadata Parse(std::span<const u8>& bytes, int depth = 0);

  // A map's value, which is empty if the key is missing.
  const Metadata& operator[](std::string_view key) const;

  u64 number = 0;
  std::string text;
  std::vector<Metadata> items;  // A map's keys and values alternate.
};

}  // namespace isa
