// Compiles only if the driver's declarations agree with HIP's own headers.
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include "../native/hip.h"

using namespace tenon::rocm::hip;

#define SAME_FIELD(ours, theirs)                                                       \
  static_assert(offsetof(Properties, ours) == offsetof(hipDeviceProp_tR0600, theirs)); \
  static_assert(std::is_same_v<decltype(Properties::ours), decltype(hipDeviceProp_tR0600::theirs)>);
SAME_FIELD(name, name)
SAME_FIELD(memory_bytes, totalGlobalMem)
SAME_FIELD(shared_bytes, sharedMemPerBlock)
SAME_FIELD(compute_units, multiProcessorCount)
SAME_FIELD(architecture, gcnArchName)
static_assert(sizeof(Properties) == sizeof(hipDeviceProp_tR0600));

#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == (theirs));
SAME_VALUE(Result::kSuccess, hipSuccess)
SAME_VALUE(Result::kInvalidValue, hipErrorInvalidValue)
SAME_VALUE(Result::kOutOfMemory, hipErrorOutOfMemory)
SAME_VALUE(Result::kInvalidConfiguration, hipErrorInvalidConfiguration)
SAME_VALUE(Result::kInsufficientDriver, hipErrorInsufficientDriver)
SAME_VALUE(Result::kNoDevice, hipErrorNoDevice)
SAME_VALUE(Result::kInvalidImage, hipErrorInvalidImage)
SAME_VALUE(Result::kNoBinaryForGpu, hipErrorNoBinaryForGpu)
SAME_VALUE(Result::kUncorrectableEcc, hipErrorECCNotCorrectable)
SAME_VALUE(Result::kNotFound, hipErrorNotFound)
SAME_VALUE(Result::kNotReady, hipErrorNotReady)
SAME_VALUE(Result::kIllegalAddress, hipErrorIllegalAddress)
SAME_VALUE(Result::kLaunchTimeOut, hipErrorLaunchTimeOut)
SAME_VALUE(Result::kLaunchFailure, hipErrorLaunchFailure)
SAME_VALUE(kHostToDevice, hipMemcpyHostToDevice)
SAME_VALUE(kDeviceToHost, hipMemcpyDeviceToHost)
SAME_VALUE(kDeviceToDevice, hipMemcpyDeviceToDevice)
SAME_VALUE(kDefaultPinning, hipHostMallocDefault)
SAME_VALUE(kNonBlockingStream, hipStreamNonBlocking)
SAME_VALUE(kEventWithoutTiming, hipEventDisableTiming)
SAME_VALUE(kKernelPrivateBytes, HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)

template <typename... Ours>
struct Takes {
  template <typename... Theirs>
  static constexpr bool Like(hipError_t (*)(Theirs...)) {
    return (
        (sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>) &&
        ...);
  }
};
#define SAME_PARAMETERS(name, ...) static_assert(Takes<__VA_ARGS__>::Like(hip##name));
TENON_HIP_FUNCTIONS(SAME_PARAMETERS)

// These are casts, which no constant expression may hold.
int main() {
  const auto is = [](uintptr_t key, void* theirs) {
    return key == reinterpret_cast<uintptr_t>(theirs);
  };
  return !(is(kArgumentBuffer, HIP_LAUNCH_PARAM_BUFFER_POINTER) &&
           is(kArgumentBufferSize, HIP_LAUNCH_PARAM_BUFFER_SIZE) &&
           is(kEndOfList, HIP_LAUNCH_PARAM_END));
}
