// A Level Zero driver for tests, which runs SPIR-V on Intel's OpenCL runtime for CPUs.
//
// Each file fills its part of the loader's tables. Handles are pointers to its own objects.
#pragma once

#include <level_zero/ze_ddi.h>

#include <cstdint>
#include <functional>
#include <string>

struct _ze_context_handle_t {};

namespace standin {

// The Arc Pro B70's.
constexpr uint32_t kMaxGroupSize = 1024;
constexpr uint32_t kLocalMemory = 128 << 10;
constexpr uint32_t kMaxArgumentBytes = 2048;
constexpr uint64_t kMaxAllocation = (uint64_t{4} << 30U) - 8192;
constexpr uint32_t kComputeGroup = 1;

// The number in an environment variable, read afresh at each call.
uint64_t Setting(const char* name, uint64_t fallback);
uint64_t MemoryBytes();

// Records a call that the specification forbids, which fails `tools/emulate`. Returns `result`.
ze_result_t Misuse(const std::string& what, ze_result_t result = ZE_RESULT_ERROR_INVALID_ARGUMENT);
// Sends the leak checker's table to the report, and not to the process's standard error.
void CaptureLeakReport();

// The structure of that type in a chain of extensions, or null.
template <typename Extension>
Extension* FindExtension(const void* chain, uint32_t type) {
  const auto* link = static_cast<const ze_base_desc_t*>(chain);
  while (link != nullptr && static_cast<uint32_t>(link->stype) != type) {
    link = static_cast<const ze_base_desc_t*>(link->pNext);
  }
  return reinterpret_cast<Extension*>(const_cast<ze_base_desc_t*>(link));
}

template <typename Object>
ze_result_t Delete(Object* object) {
  delete object;
  return ZE_RESULT_SUCCESS;
}

// Where `size` bytes of device memory really are. Null unless one allocation holds them all.
void* Translate(const void* address, size_t size);
// Whether the address is in an allocation or in the unmapped pages around it.
bool IsDeviceAddress(const void* address);
// Whether one allocation of zeMemAllocHost holds all those bytes.
bool IsPinned(const void* address, size_t size);

using Command = std::function<ze_result_t()>;
// Takes a copy of the kernel's arguments and group size.
ze_result_t PrepareLaunch(ze_kernel_handle_t kernel, ze_group_count_t groups, Command* command);

}  // namespace standin
