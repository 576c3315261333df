// Objects that Level Zero loads: SPIR-V, and the native binaries that it builds from SPIR-V.
#pragma once

#include <memory>
#include <string_view>

#include "code_object.h"

namespace tenon::oneapi {

constexpr std::string_view kSpirvMagic = "\x03\x02\x23\x07";
// Precedes a binary in the GPU driver's own format.
constexpr std::string_view kNativeMagic = "TenonZeN";
constexpr const char* kBuildFlags =
    "-cl-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required";

std::unique_ptr<CodeObject> LoadSpirv(Device& device, std::string_view bytes);
std::unique_ptr<CodeObject> LoadNative(Device& device, std::string_view bytes);

}  // namespace tenon::oneapi
