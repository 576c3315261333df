#include "hip.h"

#include <string>

#include "installations.h"
#include "tenon/guard.h"

namespace tenon::rocm::hip {
namespace {

driver::Meaning MeaningOf(Result result) {
  switch (result) {
    case Result::kNoDevice:
      return {TENON_UNAVAILABLE,
              "HIP finds no AMD GPU. If there is one, check that the amdgpu module is loaded, that "
              "this user may open /dev/kfd (the group `render`), and HIP_VISIBLE_DEVICES"};
    case Result::kInsufficientDriver:
      return {TENON_UNAVAILABLE, "The amdgpu kernel module is too old for this HIP runtime"};
    case Result::kIllegalAddress:
    case Result::kLaunchFailure:
    case Result::kLaunchTimeOut:
    case Result::kUncorrectableEcc:
      return {TENON_UNAVAILABLE,
              "The GPU was lost: a kernel faulted or hung, or its memory failed. Its arrays are "
              "gone, so start the process again. The system log (dmesg) may give the cause"};
    case Result::kOutOfMemory:
      return {TENON_RESOURCE_EXHAUSTED, "Out of memory in HIP"};
    case Result::kInvalidImage:
      return {TENON_INVALID_ARGUMENT, "HIP rejects a code object"};
    case Result::kNoBinaryForGpu:
      return {TENON_INVALID_ARGUMENT, "A code object was compiled for another chip"};
    case Result::kInvalidConfiguration:
      return {TENON_INVALID_ARGUMENT, "The kernel cannot run with that grid or group"};
    case Result::kInvalidValue:
      return {TENON_INVALID_ARGUMENT, "HIP rejects an argument"};
    default:
      return {TENON_INTERNAL, "HIP failed"};
  }
}

driver::Error Lacks(const std::string& function) {
  return {TENON_UNAVAILABLE,
          "The HIP runtime has no " + function + ". Tenon needs ROCm 6 or later."};
}

driver::SharedLibrary OpenRuntime() {
  std::string cause;
  for (const std::string& folder : HipFolders()) {
    for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"}) {
      driver::SharedLibrary runtime(folder + name, Lacks);
      if (runtime.is_open()) return runtime;
      // A runtime that lacks a library of its own says more than a name that is not there.
      if (cause.empty() || !runtime.is_absent()) cause = runtime.failure();
    }
  }
  throw driver::Error(TENON_UNAVAILABLE,
                      "The HIP runtime does not load (" + cause +
                          "). Install ROCm's hip-runtime-amd or its wheel rocm-sdk-core, or name "
                          "its folder in ROCM_PATH.");
}

Functions Load() {
  const driver::SharedLibrary runtime = OpenRuntime();
  Functions functions;
#define TENON_RESOLVE(name, ...) runtime.Find(functions.name);
  TENON_HIP_FUNCTIONS(TENON_RESOLVE)
#undef TENON_RESOLVE
  return functions;
}

}  // namespace

void Check(Result result, std::string_view function) {
  if (result == Result::kSuccess) return;
  ForgetFailure();
  MeaningOf(result).Throw(function, std::to_string(static_cast<int>(result)));
}

const Functions& Api() {
  static const Functions functions = Load();
  return functions;
}

OnDevice::OnDevice(int ordinal) : ordinal_(ordinal) {
  api_.GetDevice(&before_);
  if (before_ != ordinal_) api_.SetDevice(ordinal_);
}

OnDevice::~OnDevice() {
  if (before_ != ordinal_) api_.SetDevice.unchecked(before_);
}

}  // namespace tenon::rocm::hip
