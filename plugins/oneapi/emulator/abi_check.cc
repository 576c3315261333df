// Holds the driver's own declarations of Level Zero to Intel's headers. Compiling it is the test.
//
// Debian's headers lack IpVersion, DotProductProperties, kModuleHasDpas and kQueueInOrder.
#include <level_zero/ze_api.h>

#include <type_traits>

#include "../native/level_zero_abi.h"

namespace tenon::oneapi::ze {
namespace {

#define VALUE(ours, theirs) static_assert(static_cast<uint32_t>(ours) == ZE_##theirs);

VALUE(Result::kSuccess, RESULT_SUCCESS)
VALUE(Result::kNotReady, RESULT_NOT_READY)
VALUE(Result::kDeviceLost, RESULT_ERROR_DEVICE_LOST)
VALUE(Result::kOutOfHostMemory, RESULT_ERROR_OUT_OF_HOST_MEMORY)
VALUE(Result::kOutOfDeviceMemory, RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
VALUE(Result::kBuildFailure, RESULT_ERROR_MODULE_BUILD_FAILURE)
VALUE(Result::kLinkFailure, RESULT_ERROR_MODULE_LINK_FAILURE)
VALUE(Result::kDeviceRequiresReset, RESULT_ERROR_DEVICE_REQUIRES_RESET)
VALUE(Result::kInsufficientPermissions, RESULT_ERROR_INSUFFICIENT_PERMISSIONS)
VALUE(Result::kDependencyUnavailable, RESULT_ERROR_DEPENDENCY_UNAVAILABLE)
VALUE(Result::kUninitialized, RESULT_ERROR_UNINITIALIZED)
VALUE(Result::kUnsupportedFeature, RESULT_ERROR_UNSUPPORTED_FEATURE)
VALUE(Result::kInvalidArgument, RESULT_ERROR_INVALID_ARGUMENT)
VALUE(Result::kUnsupportedSize, RESULT_ERROR_UNSUPPORTED_SIZE)
VALUE(Result::kInvalidNativeBinary, RESULT_ERROR_INVALID_NATIVE_BINARY)
VALUE(Result::kInvalidGroupSize, RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION)
VALUE(Result::kModuleUnlinked, RESULT_ERROR_INVALID_MODULE_UNLINKED)
VALUE(kInitGpuOnly, INIT_FLAG_GPU_ONLY)
VALUE(kDeviceTypeGpu, DEVICE_TYPE_GPU)
VALUE(kDeviceIsIntegrated, DEVICE_PROPERTY_FLAG_INTEGRATED)
VALUE(kModuleHasFp64, DEVICE_MODULE_FLAG_FP64)
VALUE(kQueueGroupComputes, COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE)
VALUE(kQueueAsynchronous, COMMAND_QUEUE_MODE_ASYNCHRONOUS)
VALUE(kRelaxMaxSize, RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE)
VALUE(kEventPoolHostVisible, EVENT_POOL_FLAG_HOST_VISIBLE)
VALUE(kEventScopeHost, EVENT_SCOPE_FLAG_HOST)
VALUE(kFormatSpirv, MODULE_FORMAT_IL_SPIRV)
VALUE(kFormatNative, MODULE_FORMAT_NATIVE)

// Intel's type for each of ours.
template <typename Ours>
struct Twin : std::type_identity<Ours> {};
template <typename Ours>
using TwinOf = typename Twin<Ours>::type;
template <typename Ours>
struct Twin<Ours*> : std::type_identity<TwinOf<Ours>*> {};
template <typename Ours>
struct Twin<const Ours> : std::type_identity<const TwinOf<Ours>> {};

#define TWIN(ours, theirs) \
  template <>              \
  struct Twin<ours> : std::type_identity<ze_##theirs##_t> {};
#define STRUCT(ours, theirs, type)                         \
  TWIN(ours, theirs)                                       \
  static_assert(sizeof(ours) == sizeof(ze_##theirs##_t));  \
  static_assert(ours{}.stype == ZE_STRUCTURE_TYPE_##type); \
  FIELD(ours, next, pNext)
#define FIELD(type, ours, theirs)                                        \
  static_assert(offsetof(type, ours) == offsetof(TwinOf<type>, theirs)); \
  static_assert(sizeof(type::ours) == sizeof(TwinOf<type>::theirs));

TWIN(Driver, driver_handle)
TWIN(Device, device_handle)
TWIN(Context, context_handle)
TWIN(CommandList, command_list_handle)
TWIN(EventPool, event_pool_handle)
TWIN(Event, event_handle)
TWIN(Module, module_handle)
TWIN(BuildLog, module_build_log_handle)
TWIN(Kernel, kernel_handle)

TWIN(GroupCount, group_count)
FIELD(GroupCount, x, groupCountX)
FIELD(GroupCount, y, groupCountY)
FIELD(GroupCount, z, groupCountZ)

STRUCT(DriverProperties, driver_properties, DRIVER_PROPERTIES)
FIELD(DriverProperties, version, driverVersion)

STRUCT(DeviceProperties, device_properties, DEVICE_PROPERTIES)
FIELD(DeviceProperties, type, type)
FIELD(DeviceProperties, vendor_id, vendorId)
FIELD(DeviceProperties, device_id, deviceId)
FIELD(DeviceProperties, flags, flags)
FIELD(DeviceProperties, max_allocation, maxMemAllocSize)
FIELD(DeviceProperties, simd_width, physicalEUSimdWidth)
FIELD(DeviceProperties, subslices_per_slice, numSubslicesPerSlice)
FIELD(DeviceProperties, slices, numSlices)
FIELD(DeviceProperties, name, name)

STRUCT(ComputeProperties, device_compute_properties, DEVICE_COMPUTE_PROPERTIES)
FIELD(ComputeProperties, max_group_size, maxTotalGroupSize)
FIELD(ComputeProperties, local_memory, maxSharedLocalMemory)
FIELD(ComputeProperties, subgroup_sizes, subGroupSizes)

STRUCT(ModuleProperties, device_module_properties, DEVICE_MODULE_PROPERTIES)
FIELD(ModuleProperties, flags, flags)
FIELD(ModuleProperties, max_argument_bytes, maxArgumentsSize)
FIELD(ModuleProperties, native_format, nativeKernelSupported)

STRUCT(QueueGroupProperties, command_queue_group_properties, COMMAND_QUEUE_GROUP_PROPERTIES)
FIELD(QueueGroupProperties, flags, flags)

STRUCT(MemoryProperties, device_memory_properties, DEVICE_MEMORY_PROPERTIES)
FIELD(MemoryProperties, size, totalSize)

STRUCT(ContextDesc, context_desc, CONTEXT_DESC)
STRUCT(AllocationDesc, device_mem_alloc_desc, DEVICE_MEM_ALLOC_DESC)
STRUCT(HostAllocationDesc, host_mem_alloc_desc, HOST_MEM_ALLOC_DESC)

STRUCT(QueueDesc, command_queue_desc, COMMAND_QUEUE_DESC)
FIELD(QueueDesc, ordinal, ordinal)
FIELD(QueueDesc, flags, flags)
FIELD(QueueDesc, mode, mode)

STRUCT(EventPoolDesc, event_pool_desc, EVENT_POOL_DESC)
FIELD(EventPoolDesc, flags, flags)
FIELD(EventPoolDesc, count, count)

STRUCT(EventDesc, event_desc, EVENT_DESC)
FIELD(EventDesc, index, index)
FIELD(EventDesc, signal, signal)
FIELD(EventDesc, wait, wait)

STRUCT(RelaxedLimitsDesc, relaxed_allocation_limits_exp_desc, RELAXED_ALLOCATION_LIMITS_EXP_DESC)
FIELD(RelaxedLimitsDesc, flags, flags)

STRUCT(ModuleDesc, module_desc, MODULE_DESC)
FIELD(ModuleDesc, format, format)
FIELD(ModuleDesc, size, inputSize)
FIELD(ModuleDesc, bytes, pInputModule)
FIELD(ModuleDesc, build_flags, pBuildFlags)

STRUCT(KernelDesc, kernel_desc, KERNEL_DESC)
FIELD(KernelDesc, name, pKernelName)

STRUCT(KernelProperties, kernel_properties, KERNEL_PROPERTIES)
FIELD(KernelProperties, argument_count, numKernelArgs)
FIELD(KernelProperties, spill_bytes, spillMemSize)

template <typename... Parameters>
using Signature = ze_result_t(TwinOf<Parameters>...);

// The one parameter that is an enumeration, where the driver has a plain number.
static_assert(sizeof(ze_api_version_t) == sizeof(uint32_t));
[[maybe_unused]] ze_result_t zeDriverGetApiVersion(ze_driver_handle_t, uint32_t*) { return {}; }

#define FUNCTION(name, ...) \
  static_assert(std::is_same_v<Signature<__VA_ARGS__>, decltype(ze##name)>);
TENON_LEVEL_ZERO_FUNCTIONS(FUNCTION)

}  // namespace
}  // namespace tenon::oneapi::ze
