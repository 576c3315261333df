// The part of linking that depends on the architecture.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tenon::cpu {

// A stub is a jump followed by the address that it jumps to, so it also serves as that symbol's
// entry in the global offset table.
inline constexpr size_t kStubBytes = 16;
void WriteStub(std::byte* stub, uint64_t target);

bool UsesOffsetTable(uint32_t type);

struct Reference {
  uint32_t type;
  uint64_t symbol;
  int64_t addend;
  uint64_t stub;  // there is one if the symbol is external or the type uses the offset table
};

// Patches the first bytes of `place`, which runs to the end of its section.
void Relocate(std::span<std::byte> place, const Reference& reference);

}  // namespace tenon::cpu
