#pragma once

#include <cstddef>
#include <cstdint>

namespace tenon::cpu {

inline constexpr size_t kCacheLine = 64;

constexpr size_t RoundUp(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

inline uintptr_t Address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

inline std::byte* AlignUp(std::byte* pointer, size_t alignment) {
  return pointer + (RoundUp(Address(pointer), alignment) - Address(pointer));
}

}  // namespace tenon::cpu
