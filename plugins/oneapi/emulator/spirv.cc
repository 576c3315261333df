#include "spirv.h"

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
constexpr uint32_t kFloat64 = 10;

// Addresses to Int64Atomics, then Int16, GenericPointer, Int8, a required size, float atomics.
bool IsPlainCapability(uint32_t capability) {
  return (capability >= 4 && capability <= 12) || capability == 22 || capability == 38 ||
         capability == 39 || capability == 58 || capability == 6033 || capability == 6034;
}

std::vector<uint32_t> WordsOf(std::string_view spirv) {
  std::vector<uint32_t> words(spirv.size() / sizeof(uint32_t));
  std::memcpy(words.data(), spirv.data(), words.size() * sizeof(uint32_t));
  return words;
}

}  // namespace

// Capabilities come first, two words each.
bool DeclaresFloat64(std::string_view spirv) {
  const std::vector<uint32_t> words = WordsOf(spirv);
  for (size_t at = kHeaderWords; at + 1 < words.size(); at += 2) {
    if ((words[at] & 0xffffU) != kOpCapability) break;
    if (words[at + 1] == kFloat64) return true;
  }
  return false;
}

bool MayUseSubgroups(std::string_view spirv) {
  if (spirv.find("sub_group") != spirv.npos || spirv.find("Subgroup") != spirv.npos) return true;
  const std::vector<uint32_t> words = WordsOf(spirv);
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
