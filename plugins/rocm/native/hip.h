// The part of HIP that the driver uses, from the runtime that the machine has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "tenon/loader.h"

namespace tenon::rocm::hip {

using Stream = struct StreamObject*;
using Event = struct EventObject*;
using Module = struct ModuleObject*;
using Kernel = struct KernelObject*;

enum class Result : int {  // NOLINT(performance-enum-size)
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidConfiguration = 9,
  kInsufficientDriver = 35,
  kNoDevice = 100,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kUncorrectableEcc = 214,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kLaunchTimeOut = 702,
  kLaunchFailure = 719,
};

constexpr int kHostToDevice = 1, kDeviceToHost = 2, kDeviceToDevice = 3;
constexpr unsigned kDefaultPinning = 0;
constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr int kKernelPrivateBytes = 3;
// The keys of a launch's `extra` list.
constexpr uintptr_t kArgumentBuffer = 1, kArgumentBufferSize = 2, kEndOfList = 3;

// hipDeviceProp_tR0600, whose layout is fixed by its name.
struct Properties {
  char name[256];
  char unused_1[32];
  size_t memory_bytes;
  size_t shared_bytes;
  char unused_2[84];
  int compute_units;
  char unused_3[768];
  char architecture[256];  // such as gfx942:sramecc+:xnack-
  char unused_4[56];
};

// Each returns a Result. The runtime exports it with the prefix `hip`.
#define TENON_HIP_FUNCTIONS(X)                                                              \
  X(Init, unsigned)                                                                         \
  X(GetLastError)                                                                           \
  X(GetDeviceCount, int*)                                                                   \
  X(GetDevicePropertiesR0600, Properties*, int)                                             \
  X(GetDevice, int*)                                                                        \
  X(SetDevice, int)                                                                         \
  X(Malloc, void**, size_t)                                                                 \
  X(Free, void*)                                                                            \
  X(HostMalloc, void**, size_t, unsigned)                                                   \
  X(HostFree, void*)                                                                        \
  X(MemGetInfo, size_t*, size_t*)                                                           \
  X(MemcpyAsync, void*, const void*, size_t, int, Stream)                                   \
  X(StreamCreateWithFlags, Stream*, unsigned)                                               \
  X(StreamSynchronize, Stream)                                                              \
  X(StreamWaitEvent, Stream, Event, unsigned)                                               \
  X(StreamDestroy, Stream)                                                                  \
  X(EventCreateWithFlags, Event*, unsigned)                                                 \
  X(EventRecord, Event, Stream)                                                             \
  X(EventQuery, Event)                                                                      \
  X(EventSynchronize, Event)                                                                \
  X(EventDestroy, Event)                                                                    \
  X(ModuleLoadData, Module*, const void*)                                                   \
  X(ModuleGetFunction, Kernel*, Module, const char*)                                        \
  X(ModuleUnload, Module)                                                                   \
  X(FuncGetAttribute, int*, int, Kernel)                                                    \
  X(ModuleLaunchKernel, Kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**)

// Throws an Error unless `result` is success.
void Check(Result result, std::string_view function);

template <typename... Parameters>
using Function = driver::Function<Result, Parameters...>;

struct Functions {
#define TENON_DECLARE(name, ...) Function<__VA_ARGS__> name{"hip" #name};
  TENON_HIP_FUNCTIONS(TENON_DECLARE)
#undef TENON_DECLARE
};

// Opens the runtime at the first call. Throws if there is none.
const Functions& Api();

// HIP keeps each thread's last failure, which another library would take for its own.
inline void ForgetFailure() { Api().GetLastError.unchecked(); }

// HIP has a current device for each thread, on which other libraries may rely too.
class OnDevice {
 public:
  explicit OnDevice(int ordinal);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  const Functions& api_ = Api();
  int ordinal_;
  int before_ = 0;
};

// A failure to destroy is ignored: it comes from a lost device, which other calls report.
struct Destroy {
  void operator()(Event handle) const { Api().EventDestroy.unchecked(handle); }
  void operator()(Module handle) const { Api().ModuleUnload.unchecked(handle); }
  void operator()(Stream handle) const {
    Api().StreamSynchronize.unchecked(handle);
    Api().StreamDestroy.unchecked(handle);
  }
};

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

// Calls a function whose first parameter receives a new handle.
template <typename Handle, typename Creator, typename Argument>
Owned<Handle> Create(const Creator& create, Argument argument) {
  Handle handle = nullptr;
  create(&handle, argument);
  return Owned<Handle>(handle);
}

}  // namespace tenon::rocm::hip
