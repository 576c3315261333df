#include "subgroups.h"

#include <cstdint>
#include <cstring>
#include <set>
#include <span>
#include <vector>

namespace standin {
namespace {

constexpr size_t kHeaderWords = 5;
constexpr uint32_t kOpCapability = 17, kOpConstant = 43, kOpDecorate = 71, kOpControlBarrier = 224;
constexpr uint32_t kBuiltIn = 11, kFirstSubgroupBuiltIn = 36, kWorkgroupScope = 2;

// Addresses to Int64Atomics, then Int16, GenericPointer, Int8, and the one for a required size.
bool IsPlainCapability(uint32_t capability) {
  return (capability >= 4 && capability <= 12) || capability == 22 || capability == 38 ||
         capability == 39 || capability == 58;
}

}  // namespace

bool MayUseSubgroups(std::string_view spirv) {
  if (spirv.find("sub_group") != spirv.npos || spirv.find("Subgroup") != spirv.npos) return true;
  std::vector<uint32_t> words(spirv.size() / sizeof(uint32_t));
  std::memcpy(words.data(), spirv.data(), words.size() * sizeof(uint32_t));
  std::set<uint32_t> workgroup_scopes;
  for (size_t at = kHeaderWords; at < words.size();) {
    const uint32_t opcode = words[at] & 0xffffU;
    const size_t length = words[at] >> 16U;
    if (length == 0 || length > words.size() - at) return true;
    const std::span<const uint32_t> operands(words.data() + at + 1, length - 1);
    at += length;
    if (opcode == kOpCapability && !operands.empty() && !IsPlainCapability(operands[0]))
      return true;
    if (operands.size() != 3) continue;
    if (opcode == kOpConstant && operands[2] == kWorkgroupScope)
      workgroup_scopes.insert(operands[1]);
    if (opcode == kOpControlBarrier && !workgroup_scopes.contains(operands[0])) return true;
    if (opcode == kOpDecorate && operands[1] == kBuiltIn && operands[2] >= kFirstSubgroupBuiltIn) {
      return true;
    }
  }
  return false;
}

}  // namespace standin
