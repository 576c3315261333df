#include "level_zero.h"

#include <dlfcn.h>

#include <sstream>
#include <string>

#include "tenon/guard.h"

namespace tenon::oneapi::ze {
namespace {

struct Meaning {
  TenonStatus status;
  const char* text;
};

Meaning MeaningOf(Result result) {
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

template <typename... Parameters>
void Resolve(void* loader, Function<Parameters...>& function) {
  function.unchecked = reinterpret_cast<Result (*)(Parameters...)>(dlsym(loader, function.name));
  if (function.unchecked == nullptr) {
    throw driver::Error(TENON_UNAVAILABLE, std::string("The Level Zero loader has no ") +
                                               function.name +
                                               ". Install a newer libze_loader.so.1.");
  }
}

// The loader is never closed, since the drivers under it start threads.
Functions Load() {
  void* loader = dlopen("libze_loader.so.1", RTLD_NOW | RTLD_LOCAL);
  if (loader == nullptr) {
    throw driver::Error(
        TENON_UNAVAILABLE,
        std::string("The Level Zero loader is missing (") + dlerror() +
            "). It comes with Intel's GPU driver: on Debian and Ubuntu, install libze1 and "
            "libze-intel-gpu1.");
  }
  Functions functions;
#define TENON_RESOLVE(name, ...) Resolve(loader, functions.name);
  TENON_LEVEL_ZERO_FUNCTIONS(TENON_RESOLVE)
#undef TENON_RESOLVE
  return functions;
}

}  // namespace

void Check(Result result, std::string_view function, std::string_view detail) {
  if (result == Result::kSuccess) return;
  const Meaning meaning = MeaningOf(result);
  std::ostringstream message;
  message << meaning.text << " (" << function << " returned 0x" << std::hex
          << static_cast<uint32_t>(result) << ")." << detail;
  throw driver::Error(meaning.status, message.str());
}

const Functions& Api() {
  static const Functions functions = Load();
  return functions;
}

}  // namespace tenon::oneapi::ze
