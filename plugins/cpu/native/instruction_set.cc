#include "instruction_set.h"

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "tenon/guard.h"

namespace tenon::cpu {
namespace {

struct Feature {
  const char* name;
  uint64_t word;
  int bit;

  [[nodiscard]] bool present() const { return ((word >> bit) & 1) != 0; }
};

using Features = std::initializer_list<Feature>;

std::string Spell(Features features) {
  std::string text;
  for (const Feature& feature : features) {
    if (feature.present()) text.append(",+").append(feature.name);
  }
  return text;
}

#ifdef __x86_64__

struct Registers {
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// All zero for a leaf that the CPU does not have.
Registers Cpuid(uint32_t leaf, uint32_t subleaf = 0) {
  Registers out;
  __get_cpuid_count(leaf, subleaf, &out.eax, &out.ebx, &out.ecx, &out.edx);
  return out;
}

// The register files that the operating system saves on a context switch.
uint32_t SavedState(const Registers& basic) {
  if (!Feature{"osxsave", basic.ecx, 27}.present()) return 0;
  uint32_t low = 0;
  uint32_t high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

#endif

}  // namespace

#ifdef __x86_64__

std::vector<InstructionSet> HostInstructionSets() {
  constexpr uint32_t kYmmState = 0x06;
  constexpr uint32_t kZmmState = 0xe6;
  const Registers basic = Cpuid(1);
  const Registers extended = Cpuid(0x80000001);
  const Registers seven = Cpuid(7);
  const Registers seven_one = seven.eax >= 1 ? Cpuid(7, 1) : Registers{};

  std::vector<InstructionSet> sets{{"baseline", "+sse2"}};
  const auto add = [&](const char* name, uint32_t state, Features required, Features optional) {
    if ((SavedState(basic) & state) != state) return false;
    if (!std::ranges::all_of(required, &Feature::present)) return false;
    sets.push_back({name, sets.back().features + Spell(required) + Spell(optional)});
    return true;
  };
  const Features level3 = {
      {"sse3", basic.ecx, 0},    {"ssse3", basic.ecx, 9},   {"sse4.1", basic.ecx, 19},
      {"sse4.2", basic.ecx, 20}, {"popcnt", basic.ecx, 23}, {"cx16", basic.ecx, 13},
      {"sahf", extended.ecx, 0}, {"avx", basic.ecx, 28},    {"avx2", seven.ebx, 5},
      {"fma", basic.ecx, 12},    {"f16c", basic.ecx, 29},   {"bmi", seven.ebx, 3},
      {"bmi2", seven.ebx, 8},    {"movbe", basic.ecx, 22},  {"lzcnt", extended.ecx, 5}};
  const Features level4 = {{"avx512f", seven.ebx, 16},
                           {"avx512dq", seven.ebx, 17},
                           {"avx512cd", seven.ebx, 28},
                           {"avx512bw", seven.ebx, 30},
                           {"avx512vl", seven.ebx, 31}};
  if (add("avx2", kYmmState, level3, {{"avxvnni", seven_one.eax, 4}})) {
    add("avx512", kZmmState, level4,
        {{"avx512vnni", seven.ecx, 11}, {"avx512bf16", seven_one.eax, 5}});
  }
  return sets;
}

std::string HostVendor() {
  const uint32_t signature = Cpuid(0).ebx;
  if (signature == signature_AMD_ebx) return "amd";
  return signature == signature_INTEL_ebx ? "intel" : "other";
}

#else

std::vector<InstructionSet> HostInstructionSets() {
  // The bits are numbered here because older C libraries do not name them all.
  const uint64_t first = getauxval(AT_HWCAP);
  const uint64_t second = getauxval(AT_HWCAP2);
  const std::string baseline = "+fp-armv8,+neon";
  const std::string extensions = Spell({{"fullfp16", first, 10},
                                        {"dotprod", first, 20},
                                        {"i8mm", second, 13},
                                        {"bf16", second, 14}});
  return {{"baseline", baseline}, {"neon", baseline + extensions}};
}

std::string HostVendor() { return "other"; }

#endif

InstructionSet ChooseInstructionSet(const std::vector<InstructionSet>& available,
                                    std::string_view wanted) {
  if (wanted.empty()) return available.back();
  std::string names;
  for (const InstructionSet& set : available) {
    if (set.name == wanted) return set;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  driver::Reject("TENON_CPU_ISA is '" + std::string(wanted) +
                 "', but this CPU runs only: " + names);
}

}  // namespace tenon::cpu
