#include "level_zero.h"

#include <sstream>
#include <string>

#include "tenon/guard.h"

namespace tenon::oneapi::ze {
namespace {

driver::Meaning MeaningOf(Result result) {
  switch (result) {
    case Result::kDeviceLost:
    case Result::kDeviceRequiresReset:
      return {TENON_UNAVAILABLE,
              "The GPU was lost: it hung, was reset or was removed. Its arrays are gone, so start "
              "the process again. The system log (dmesg) may give the cause"};
    case Result::kOutOfDeviceMemory:
      return {TENON_RESOURCE_EXHAUSTED, "Out of memory on the GPU"};
    case Result::kOutOfHostMemory:
      return {TENON_RESOURCE_EXHAUSTED, "Out of memory on the host, in the GPU's driver"};
    case Result::kUnsupportedSize:
      return {TENON_RESOURCE_EXHAUSTED, "Out of memory: the GPU's driver refuses that size"};
    case Result::kBuildFailure:
    case Result::kLinkFailure:
    case Result::kModuleUnlinked:
      return {TENON_INTERNAL, "The GPU's compiler cannot build a kernel"};
    case Result::kInsufficientPermissions:
      return {TENON_UNAVAILABLE, "This user may not use the GPU: join the group `render`"};
    case Result::kDependencyUnavailable:
      return {TENON_UNAVAILABLE, "The GPU's driver lacks a library, such as its compiler (libigc)"};
    case Result::kUnsupportedFeature:
      return {TENON_UNIMPLEMENTED, "The GPU's driver lacks a feature"};
    case Result::kInvalidNativeBinary:
      return {TENON_INVALID_ARGUMENT, "The GPU's driver rejects a native binary"};
    case Result::kInvalidGroupSize:
      return {TENON_INVALID_ARGUMENT, "The kernel cannot run in groups of that size"};
    case Result::kInvalidArgument:
      return {TENON_INVALID_ARGUMENT, "The GPU's driver rejects an argument"};
    default:
      return {TENON_INTERNAL, "The GPU's driver failed"};
  }
}

driver::Error Lacks(const std::string& function) {
  return {TENON_UNAVAILABLE,
          "The Level Zero loader has no " + function + ". Install a newer libze_loader.so.1."};
}

Functions Load() {
  const driver::SharedLibrary loader("libze_loader.so.1", Lacks);
  if (!loader.is_open()) {
    throw driver::Error(
        TENON_UNAVAILABLE,
        "The Level Zero loader is missing (" + loader.failure() +
            "). It comes with Intel's GPU driver: on Debian and Ubuntu, install libze1 and "
            "libze-intel-gpu1.");
  }
  Functions functions;
#define TENON_RESOLVE(name, ...) loader.Find(functions.name);
  TENON_LEVEL_ZERO_FUNCTIONS(TENON_RESOLVE)
#undef TENON_RESOLVE
  return functions;
}

}  // namespace

void Check(Result result, std::string_view function, std::string_view detail) {
  if (result == Result::kSuccess) return;
  std::ostringstream number;
  number << "0x" << std::hex << static_cast<uint32_t>(result);
  MeaningOf(result).Throw(function, number.str(), detail);
}

const Functions& Api() {
  static const Functions functions = Load();
  return functions;
}

}  // namespace tenon::oneapi::ze
