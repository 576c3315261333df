// Which instructions this CPU and its operating system can run.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tenon::cpu {

struct InstructionSet {
  std::string name;      // baseline, avx2, avx512 or neon
  std::string features;  // in LLVM's spelling
};

#ifdef __x86_64__
inline constexpr std::string_view kArchitecture = "x86_64";
#elif defined(__aarch64__)
inline constexpr std::string_view kArchitecture = "aarch64";
#else
#error "Tenon's CPU backend supports x86-64 and AArch64."
#endif

// From the baseline up to the best.
std::vector<InstructionSet> HostInstructionSets();

// The one named `wanted`, or the best if that is empty.
InstructionSet ChooseInstructionSet(const std::vector<InstructionSet>& available,
                                    std::string_view wanted);

// amd, intel or other.
std::string HostVendor();

}  // namespace tenon::cpu
