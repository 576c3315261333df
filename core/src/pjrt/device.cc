// Devices, their descriptions and their memories.
#include "pjrt/objects.h"

namespace tenon::pjrt {
namespace {

void RequireLocal(const PJRT_Device& device) {
  if (device.device != nullptr) return;
  Fail(Code::kInvalidArgument, device.description.short_text, " belongs to process ",
       device.description.process, ".");
}

void DescriptionId(PJRT_DeviceDescription_Id_Args& args) { args.id = args.device_description->id; }

void DescriptionProcess(PJRT_DeviceDescription_ProcessIndex_Args& args) {
  args.process_index = args.device_description->process;
}

void DescriptionAttributes(PJRT_DeviceDescription_Attributes_Args& args) {
  args.attributes = nullptr;
  args.num_attributes = 0;
}

void DescriptionKind(PJRT_DeviceDescription_Kind_Args& args) {
  SetString(args.device_description->kind, args.device_kind, args.device_kind_size);
}

void DescriptionDebugString(PJRT_DeviceDescription_DebugString_Args& args) {
  SetString(args.device_description->short_text, args.debug_string, args.debug_string_size);
}

void DescriptionToString(PJRT_DeviceDescription_ToString_Args& args) {
  SetString(args.device_description->text, args.to_string, args.to_string_size);
}

void GetDescription(PJRT_Device_GetDescription_Args& args) {
  args.device_description = &args.device->description;
}

void IsAddressable(PJRT_Device_IsAddressable_Args& args) {
  args.is_addressable = args.device->device != nullptr;
}

void HardwareId(PJRT_Device_LocalHardwareId_Args& args) {
  args.local_hardware_id = args.device->device != nullptr ? args.device->description.ordinal : -1;
}

void DeviceMemories(PJRT_Device_AddressableMemories_Args& args) {
  SetList(args.device->memories, args.memories, args.num_memories);
}

void DefaultMemory(PJRT_Device_DefaultMemory_Args& args) {
  args.memory = FindMemory(*args.device, "");
}

void DeviceMemoryStats(PJRT_Device_MemoryStats_Args& args) {
  RequireLocal(*args.device);
  DriverDevice& hardware = *args.device->device->hardware();
  const AllocationStats& stats = hardware.stats();
  args.bytes_in_use = static_cast<int64_t>(stats.bytes_in_use);
  args.peak_bytes_in_use = static_cast<int64_t>(stats.peak_bytes_in_use);
  args.num_allocs = static_cast<int64_t>(stats.allocations);
  args.bytes_limit = static_cast<int64_t>(hardware.info().memory_bytes);
  args.largest_alloc_size = static_cast<int64_t>(stats.largest_allocation);
  args.peak_bytes_in_use_is_set = args.num_allocs_is_set = args.largest_alloc_size_is_set = true;
  args.bytes_limit_is_set = args.bytes_limit != 0;
  args.bytes_reserved_is_set = false;
  args.peak_bytes_reserved_is_set = args.bytes_reservable_limit_is_set = false;
  args.largest_free_block_bytes_is_set = false;
  args.pool_bytes_is_set = args.peak_pool_bytes_is_set = false;
}

void MemoryId(PJRT_Memory_Id_Args& args) { args.id = args.memory->id; }
void MemoryKindId(PJRT_Memory_Kind_Id_Args& args) { args.kind_id = args.memory->kind_id; }

void MemoryKind(PJRT_Memory_Kind_Args& args) {
  SetString(args.memory->kind, args.kind, args.kind_size);
}

void MemoryDebugString(PJRT_Memory_DebugString_Args& args) {
  SetString(args.memory->text, args.debug_string, args.debug_string_size);
}

void MemoryToString(PJRT_Memory_ToString_Args& args) {
  SetString(args.memory->text, args.to_string, args.to_string_size);
}

void MemoryDevices(PJRT_Memory_AddressableByDevices_Args& args) {
  args.devices = &args.memory->device;
  args.num_devices = 1;
}

}  // namespace

PJRT_Memory* FindMemory(const PJRT_Device& device, std::string_view kind) {
  RequireLocal(device);
  for (PJRT_Memory* memory : device.memories) {
    if (kind.empty() || memory->kind == kind) return memory;
  }
  Fail(Code::kUnimplemented, device.description.short_text, " has no memory of kind ", kind, ".");
}

void BindDevices(PJRT_Api& api) {
  TENON_BIND(api, PJRT_DeviceDescription_Id, DescriptionId);
  TENON_BIND(api, PJRT_DeviceDescription_ProcessIndex, DescriptionProcess);
  TENON_BIND(api, PJRT_DeviceDescription_Attributes, DescriptionAttributes);
  TENON_BIND(api, PJRT_DeviceDescription_Kind, DescriptionKind);
  TENON_BIND(api, PJRT_DeviceDescription_DebugString, DescriptionDebugString);
  TENON_BIND(api, PJRT_DeviceDescription_ToString, DescriptionToString);
  TENON_BIND(api, PJRT_Device_GetDescription, GetDescription);
  TENON_BIND(api, PJRT_Device_IsAddressable, IsAddressable);
  TENON_BIND(api, PJRT_Device_LocalHardwareId, HardwareId);
  TENON_BIND(api, PJRT_Device_AddressableMemories, DeviceMemories);
  TENON_BIND(api, PJRT_Device_DefaultMemory, DefaultMemory);
  TENON_BIND(api, PJRT_Device_MemoryStats, DeviceMemoryStats);
  TENON_BIND(api, PJRT_Memory_Id, MemoryId);
  TENON_BIND(api, PJRT_Memory_Kind, MemoryKind);
  TENON_BIND(api, PJRT_Memory_Kind_Id, MemoryKindId);
  TENON_BIND(api, PJRT_Memory_DebugString, MemoryDebugString);
  TENON_BIND(api, PJRT_Memory_ToString, MemoryToString);
  TENON_BIND(api, PJRT_Memory_AddressableByDevices, MemoryDevices);
}

}  // namespace tenon::pjrt
