// The driver, its devices and their contexts. A device answers queries as the chosen chip would.
#include <algorithm>
#include <array>
#include <cstdio>

#include "chips.h"
#include "standin.h"

struct _ze_driver_handle_t {};
struct _ze_device_handle_t {};

namespace standin {
namespace {

// Two extensions that are newer than Debian's headers.
constexpr uint32_t kIpVersion = 0x1000f;
constexpr uint32_t kDotProducts = 0x30013;
struct OneNumber {
  ze_structure_type_t stype;
  void* next;
  uint32_t value;
};

_ze_driver_handle_t the_driver;
std::array<_ze_device_handle_t, 16> the_devices;

uint32_t DeviceCount() { return std::min(Setting("STANDIN_DEVICES", 2), the_devices.size()); }

// Level Zero's convention for lists: returns how many items to write.
uint32_t Offer(uint32_t available, uint32_t* count, const void* items) {
  *count = *count == 0 ? available : std::min(*count, available);
  return items != nullptr ? *count : 0;
}

template <typename Properties>
void Clear(Properties* properties) {
  *properties = {.stype = properties->stype, .pNext = properties->pNext};
}

ze_result_t Init(ze_init_flags_t /*flags*/) {
  return DeviceCount() > 0 ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNINITIALIZED;
}

ze_result_t DriverGet(uint32_t* count, ze_driver_handle_t* drivers) {
  CaptureLeakReport();
  if (Offer(1, count, drivers) > 0) *drivers = &the_driver;
  return ZE_RESULT_SUCCESS;
}

ze_result_t DriverGetApiVersion(ze_driver_handle_t /*driver*/, ze_api_version_t* version) {
  *version = static_cast<ze_api_version_t>(ZE_MAKE_VERSION(1, 6));
  return ZE_RESULT_SUCCESS;
}

ze_result_t DriverGetProperties(ze_driver_handle_t /*driver*/, ze_driver_properties_t* out) {
  Clear(out);
  out->driverVersion = Setting("STANDIN_VERSION", 1);
  return ZE_RESULT_SUCCESS;
}

ze_result_t DriverGetExtensions(ze_driver_handle_t /*driver*/, uint32_t* count,
                                ze_driver_extension_properties_t* out) {
  if (Offer(1, count, out) > 0) *out = {ZE_RELAXED_ALLOCATION_LIMITS_EXP_NAME, 1U << 16U};
  return ZE_RESULT_SUCCESS;
}

ze_result_t DeviceGet(ze_driver_handle_t /*driver*/, uint32_t* count, ze_device_handle_t* out) {
  const uint32_t wanted = Offer(DeviceCount(), count, out);
  for (uint32_t index = 0; index < wanted; ++index) out[index] = &the_devices[index];
  return ZE_RESULT_SUCCESS;
}

ze_result_t DeviceGetProperties(ze_device_handle_t device, ze_device_properties_t* out) {
  const Chip& chip = TheChip();
  Clear(out);
  out->type = ZE_DEVICE_TYPE_GPU;
  out->vendorId = 0x8086;
  out->deviceId = chip.device_id;
  out->flags = chip.is_integrated ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0;
  out->maxMemAllocSize = kMaxAllocation;
  out->numThreadsPerEU = 8;
  out->physicalEUSimdWidth = chip.simd_width;
  out->numEUsPerSubslice = 8;
  out->numSubslicesPerSlice = 2;
  out->numSlices = chip.cores / 2;
  out->uuid.id[0] = device - the_devices.data();
  std::snprintf(out->name, sizeof out->name, "CPU stand-in for an Intel %s", chip.name);
  if (auto* ip = FindExtension<OneNumber>(out->pNext, kIpVersion)) {
    ip->value = (chip.ip_major << 22U) | (chip.ip_minor << 14U);
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t DeviceGetCompute(ze_device_handle_t /*device*/, ze_device_compute_properties_t* out) {
  Clear(out);
  out->maxTotalGroupSize = kMaxGroupSize;
  out->maxGroupSizeX = out->maxGroupSizeY = out->maxGroupSizeZ = kMaxGroupSize;
  out->maxGroupCountX = out->maxGroupCountY = out->maxGroupCountZ = UINT32_MAX;
  out->maxSharedLocalMemory = TheChip().local_memory;
  out->numSubGroupSizes = 2;
  out->subGroupSizes[0] = 16;
  out->subGroupSizes[1] = 32;
  return ZE_RESULT_SUCCESS;
}

ze_result_t DeviceGetModule(ze_device_handle_t /*device*/, ze_device_module_properties_t* out) {
  Clear(out);
  out->spirvVersionSupported = ZE_MAKE_VERSION(1, 4);
  out->flags =
      ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS | ZE_DEVICE_MODULE_FLAG_DP4A;
  if (TheChip().has_float64) out->flags |= ZE_DEVICE_MODULE_FLAG_FP64;
  out->maxArgumentsSize = kMaxArgumentBytes;
  // Keeps its native binaries apart from a real card's in the cache.
  std::ranges::copy("stand-in", out->nativeKernelSupported.id);
  if (auto* products = FindExtension<OneNumber>(out->pNext, kDotProducts)) {
    products->value = TheChip().has_dpas ? 3 : 1;  // DP4A is 1, and DPAS 2
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t DeviceGetMemory(ze_device_handle_t /*device*/, uint32_t* count,
                            ze_device_memory_properties_t* out) {
  if (Offer(1, count, out) > 0) {
    Clear(out);
    out->totalSize = MemoryBytes();
  }
  return ZE_RESULT_SUCCESS;
}

// The group that only copies comes first, to catch whoever assumes that group 0 computes.
ze_result_t DeviceGetQueueGroups(ze_device_handle_t /*device*/, uint32_t* count,
                                 ze_command_queue_group_properties_t* out) {
  const uint32_t wanted = Offer(2, count, out);
  for (uint32_t index = 0; index < wanted; ++index) {
    Clear(&out[index]);
    out[index].numQueues = 1;
    out[index].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
    if (index == kComputeGroup) out[index].flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t ContextCreate(ze_driver_handle_t /*driver*/, const ze_context_desc_t* /*desc*/,
                          ze_context_handle_t* context) {
  *context = new _ze_context_handle_t;
  return ZE_RESULT_SUCCESS;
}

}  // namespace
}  // namespace standin

using namespace standin;

ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t /*version*/, ze_global_dditable_t* table) {
  table->pfnInit = Init;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDriverProcAddrTable(ze_api_version_t /*version*/, ze_driver_dditable_t* table) {
  table->pfnGet = DriverGet;
  table->pfnGetApiVersion = DriverGetApiVersion;
  table->pfnGetProperties = DriverGetProperties;
  table->pfnGetExtensionProperties = DriverGetExtensions;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDeviceProcAddrTable(ze_api_version_t /*version*/, ze_device_dditable_t* table) {
  table->pfnGet = DeviceGet;
  table->pfnGetProperties = DeviceGetProperties;
  table->pfnGetComputeProperties = DeviceGetCompute;
  table->pfnGetModuleProperties = DeviceGetModule;
  table->pfnGetMemoryProperties = DeviceGetMemory;
  table->pfnGetCommandQueueGroupProperties = DeviceGetQueueGroups;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetContextProcAddrTable(ze_api_version_t /*version*/, ze_context_dditable_t* table) {
  table->pfnCreate = ContextCreate;
  table->pfnDestroy = Delete;
  return ZE_RESULT_SUCCESS;
}
