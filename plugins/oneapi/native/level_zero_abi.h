// The few Level Zero types that the driver uses, declared here so that the wheel builds without
// Intel's headers. emulator/abi_check.cc holds them to those headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tenon::oneapi::ze {

using Driver = struct DriverObject*;
using Device = struct DeviceObject*;
using Context = struct ContextObject*;
using CommandList = struct CommandListObject*;
using EventPool = struct EventPoolObject*;
using Event = struct EventObject*;
using Module = struct ModuleObject*;
using BuildLog = struct BuildLogObject*;
using Kernel = struct KernelObject*;
using Uuid = std::array<uint8_t, 16>;
using Name = std::array<char, 256>;

enum class Result : uint32_t {
  kSuccess = 0,
  kNotReady = 1,
  kDeviceLost = 0x70000001,
  kOutOfHostMemory = 0x70000002,
  kOutOfDeviceMemory = 0x70000003,
  kBuildFailure = 0x70000004,
  kLinkFailure = 0x70000005,
  kDeviceRequiresReset = 0x70000006,
  kInsufficientPermissions = 0x70010000,
  kDependencyUnavailable = 0x70020000,
  kUninitialized = 0x78000001,
  kUnsupportedFeature = 0x78000003,
  kInvalidArgument = 0x78000004,
  kUnsupportedSize = 0x78000009,
  kInvalidNativeBinary = 0x7800000f,
  kInvalidGroupSize = 0x78000013,
  kModuleUnlinked = 0x78000018,
};

constexpr uint32_t kInitGpuOnly = 1;
constexpr uint32_t kDeviceTypeGpu = 1;
constexpr uint32_t kDeviceIsIntegrated = 1;
constexpr uint32_t kModuleHasFp64 = 2;
constexpr uint32_t kModuleHasDpas = 2;
constexpr uint32_t kQueueGroupComputes = 1;
constexpr uint32_t kQueueInOrder = 2;
constexpr uint32_t kQueueAsynchronous = 2;
constexpr uint32_t kRelaxMaxSize = 1;
constexpr uint32_t kEventPoolHostVisible = 1;
constexpr uint32_t kEventScopeHost = 4;
constexpr uint32_t kFormatSpirv = 0;
constexpr uint32_t kFormatNative = 1;

struct DriverProperties {
  uint32_t stype = 0x1;
  void* next;
  Uuid uuid;
  uint32_t version;
};

struct DeviceProperties {
  uint32_t stype = 0x3;
  void* next;
  uint32_t type, vendor_id, device_id, flags, subdevice_id, clock_rate;
  uint64_t max_allocation;
  uint32_t max_contexts, max_priority, threads_per_eu, simd_width, eus_per_subslice;
  uint32_t subslices_per_slice, slices;
  uint64_t timer_resolution;
  uint32_t timestamp_bits, kernel_timestamp_bits;
  Uuid uuid;
  Name name;
};

struct IpVersion {
  uint32_t stype = 0x1000f;
  const void* next;
  uint32_t version;
};

struct ComputeProperties {
  uint32_t stype = 0x4;
  void* next;
  uint32_t max_group_size;
  std::array<uint32_t, 3> max_group_extents, max_group_counts;
  uint32_t local_memory, subgroup_size_count;
  std::array<uint32_t, 8> subgroup_sizes;
};

struct ModuleProperties {
  uint32_t stype = 0x5;
  void* next;
  uint32_t spirv_version, flags, fp16_flags, fp32_flags, fp64_flags;
  uint32_t max_argument_bytes, printf_bytes;
  Uuid native_format;
};

// An extension of Intel's GPU driver, which is not in the loader's headers.
struct DotProductProperties {
  uint32_t stype = 0x30013;
  void* next;
  uint32_t flags;
};

struct QueueGroupProperties {
  uint32_t stype = 0x6;
  void* next;
  uint32_t flags;
  size_t max_fill_pattern;
  uint32_t queues;
};

struct MemoryProperties {
  uint32_t stype = 0x7;
  void* next;
  uint32_t flags, clock_rate, bus_width;
  uint64_t size;
  Name name;
};

struct ContextDesc {
  uint32_t stype = 0xd;
  const void* next;
  uint32_t flags;
};

struct QueueDesc {
  uint32_t stype = 0xe;
  const void* next;
  uint32_t ordinal, index, flags, mode, priority;
};

struct EventPoolDesc {
  uint32_t stype = 0x10;
  const void* next;
  uint32_t flags, count;
};

struct EventDesc {
  uint32_t stype = 0x11;
  const void* next;
  uint32_t index, signal, wait;
};

struct AllocationDesc {
  uint32_t stype = 0x15;
  const void* next;
  uint32_t flags, ordinal;
};

struct HostAllocationDesc {
  uint32_t stype = 0x16;
  const void* next;
  uint32_t flags;
};

struct RelaxedLimitsDesc {
  uint32_t stype = 0x20001;
  const void* next;
  uint32_t flags;
};

struct ModuleDesc {
  uint32_t stype = 0x1b;
  const void* next;
  uint32_t format;
  size_t size;
  const void* bytes;
  const char* build_flags;
  const void* constants;
};

struct KernelDesc {
  uint32_t stype = 0x1d;
  const void* next;
  uint32_t flags;
  const char* name;
};

struct KernelProperties {
  uint32_t stype = 0x1e;
  void* next;
  uint32_t argument_count;
  std::array<uint32_t, 3> required_group;
  uint32_t required_subgroups, required_subgroup_size, max_subgroup_size, max_subgroups;
  uint32_t local_bytes, private_bytes, spill_bytes;
  Uuid kernel_id, module_id;
};

struct GroupCount {
  uint32_t x, y, z;
};

// X(name, parameters...) for each function. All return a Result.
#define TENON_LEVEL_ZERO_FUNCTIONS(X)                                                              \
  X(Init, uint32_t)                                                                                \
  X(DriverGet, uint32_t*, Driver*)                                                                 \
  X(DriverGetApiVersion, Driver, uint32_t*)                                                        \
  X(DriverGetProperties, Driver, DriverProperties*)                                                \
  X(DeviceGet, Driver, uint32_t*, Device*)                                                         \
  X(DeviceGetProperties, Device, DeviceProperties*)                                                \
  X(DeviceGetComputeProperties, Device, ComputeProperties*)                                        \
  X(DeviceGetModuleProperties, Device, ModuleProperties*)                                          \
  X(DeviceGetMemoryProperties, Device, uint32_t*, MemoryProperties*)                               \
  X(DeviceGetCommandQueueGroupProperties, Device, uint32_t*, QueueGroupProperties*)                \
  X(ContextCreate, Driver, const ContextDesc*, Context*)                                           \
  X(ContextDestroy, Context)                                                                       \
  X(MemAllocDevice, Context, const AllocationDesc*, size_t, size_t, Device, void**)                \
  X(MemAllocHost, Context, const HostAllocationDesc*, size_t, size_t, void**)                      \
  X(MemFree, Context, void*)                                                                       \
  X(CommandListCreateImmediate, Context, Device, const QueueDesc*, CommandList*)                   \
  X(CommandListDestroy, CommandList)                                                               \
  X(CommandListAppendBarrier, CommandList, Event, uint32_t, Event*)                                \
  X(CommandListAppendMemoryCopy, CommandList, void*, const void*, size_t, Event, uint32_t, Event*) \
  X(CommandListAppendLaunchKernel, CommandList, Kernel, const GroupCount*, Event, uint32_t,        \
    Event*)                                                                                        \
  X(EventPoolCreate, Context, const EventPoolDesc*, uint32_t, Device*, EventPool*)                 \
  X(EventPoolDestroy, EventPool)                                                                   \
  X(EventCreate, EventPool, const EventDesc*, Event*)                                              \
  X(EventDestroy, Event)                                                                           \
  X(EventHostSynchronize, Event, uint64_t)                                                         \
  X(EventQueryStatus, Event)                                                                       \
  X(EventHostReset, Event)                                                                         \
  X(ModuleCreate, Context, Device, const ModuleDesc*, Module*, BuildLog*)                          \
  X(ModuleDestroy, Module)                                                                         \
  X(ModuleGetKernelNames, Module, uint32_t*, const char**)                                         \
  X(ModuleGetNativeBinary, Module, size_t*, uint8_t*)                                              \
  X(ModuleBuildLogGetString, BuildLog, size_t*, char*)                                             \
  X(ModuleBuildLogDestroy, BuildLog)                                                               \
  X(KernelCreate, Module, const KernelDesc*, Kernel*)                                              \
  X(KernelDestroy, Kernel)                                                                         \
  X(KernelGetProperties, Kernel, KernelProperties*)                                                \
  X(KernelSetGroupSize, Kernel, uint32_t, uint32_t, uint32_t)                                      \
  X(KernelSetArgumentValue, Kernel, uint32_t, size_t, const void*)

}  // namespace tenon::oneapi::ze
