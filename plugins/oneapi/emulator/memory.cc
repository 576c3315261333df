// Device memory. The address that a caller gets is in pages that nothing may touch, and the bytes
// live elsewhere: only copies and kernel arguments are translated. They end at a guard page.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "standin.h"

namespace standin {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kGuard = 16 * kPage;
constexpr size_t kPoisonedBytes = 1 << 20;  // more would commit memory that may never be used

// The mapping is: the addresses handed out, a guard, the bytes, and a guard.
struct Allocation {
  ze_device_handle_t device;
  char* mapping;
  size_t span;  // of each half, with its guard
  char* address;
  size_t size;
};

struct Heap {
  std::mutex mutex;
  std::map<const char*, Allocation> allocations;  // by mapping
  std::map<ze_device_handle_t, uint64_t> used;
  std::map<const char*, size_t> pinned;
  uint64_t pinned_bytes = 0;

  Allocation* Around(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    auto found = allocations.upper_bound(byte);
    if (found == allocations.begin()) return nullptr;
    Allocation& allocation = (--found)->second;
    return byte < allocation.mapping + allocation.span ? &allocation : nullptr;
  }
};

Heap& heap = *new Heap;  // never destroyed: threads may outlive static objects

size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

ze_result_t AllocDevice(ze_context_handle_t /*context*/, const ze_device_mem_alloc_desc_t* desc,
                        size_t size, size_t alignment, ze_device_handle_t device, void** out) {
  const auto* relaxed = FindExtension<ze_relaxed_allocation_limits_exp_desc_t>(
      desc->pNext, ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC);
  const bool is_relaxed =
      relaxed != nullptr && (relaxed->flags & ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE) != 0;
  if (size > kMaxAllocation && !is_relaxed) return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;

  const std::scoped_lock lock(heap.mutex);
  const uint64_t free_bytes = Setting("STANDIN_FREE_MEMORY", MemoryBytes());
  if (size > free_bytes || heap.used[device] > free_bytes - size) {
    return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
  }
  const size_t padded = RoundUp(size, std::max<size_t>(alignment, 8));
  const size_t pages = RoundUp(padded, kPage);
  const size_t span = pages + kGuard;
  auto* mapping = static_cast<char*>(
      mmap(nullptr, 2 * span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (mapping == MAP_FAILED) return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
  if (mprotect(mapping + span, pages, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, 2 * span);
    return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
  }
  // Memory that was never written reads as NaN or -1, and not as a plausible zero.
  std::memset(mapping + span, 0xff, std::min(pages, kPoisonedBytes));
  char* address = mapping + pages - padded;
  heap.allocations[mapping] = {device, mapping, span, address, size};
  heap.used[device] += size;
  *out = address;
  return ZE_RESULT_SUCCESS;
}

ze_result_t AllocHost(ze_context_handle_t /*context*/, const ze_host_mem_alloc_desc_t* /*desc*/,
                      size_t size, size_t /*alignment*/, void** out) {
  if (size > kMaxAllocation) return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
  const std::scoped_lock lock(heap.mutex);
  if (heap.pinned_bytes + size > Setting("STANDIN_PINNED_MEMORY", MemoryBytes()) ||
      posix_memalign(out, kPage, size) != 0) {
    return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
  }
  heap.pinned[static_cast<char*>(*out)] = size;
  heap.pinned_bytes += size;
  return ZE_RESULT_SUCCESS;
}

ze_result_t Free(ze_context_handle_t /*context*/, void* address) {
  const std::scoped_lock lock(heap.mutex);
  if (const auto block = heap.pinned.extract(static_cast<char*>(address))) {
    heap.pinned_bytes -= block.mapped();
    std::free(address);
    return ZE_RESULT_SUCCESS;
  }
  const Allocation* found = heap.Around(address);
  if (found == nullptr || found->address != address) {
    return Misuse("zeMemFree was given an address that is not an allocation's");
  }
  const Allocation allocation = *found;
  heap.allocations.erase(allocation.mapping);
  heap.used[allocation.device] -= allocation.size;
  munmap(allocation.mapping, 2 * allocation.span);
  return ZE_RESULT_SUCCESS;
}

ze_result_t GetAllocProperties(ze_context_handle_t /*context*/, const void* address,
                               ze_memory_allocation_properties_t* out, ze_device_handle_t* device) {
  const bool is_known = Translate(address, 1) != nullptr;
  out->type = is_known ? ZE_MEMORY_TYPE_DEVICE : ZE_MEMORY_TYPE_UNKNOWN;
  if (is_known && device != nullptr) {
    const std::scoped_lock lock(heap.mutex);
    *device = heap.Around(address)->device;
  }
  return ZE_RESULT_SUCCESS;
}

}  // namespace

void* Translate(const void* address, size_t size) {
  const std::scoped_lock lock(heap.mutex);
  const Allocation* found = heap.Around(address);
  if (found == nullptr || address < found->address) return nullptr;
  const size_t offset = static_cast<const char*>(address) - found->address;
  if (offset > found->size || size > found->size - offset) return nullptr;
  return found->address + found->span + offset;
}

bool IsDeviceAddress(const void* address) {
  const std::scoped_lock lock(heap.mutex);
  return heap.Around(address) != nullptr;
}

bool IsPinned(const void* address, size_t size) {
  const std::scoped_lock lock(heap.mutex);
  const auto* start = static_cast<const char*>(address);
  auto block = heap.pinned.upper_bound(start);
  if (block == heap.pinned.begin()) return false;
  --block;
  return start + size <= block->first + block->second;
}

}  // namespace standin

ze_result_t zeGetMemProcAddrTable(ze_api_version_t /*version*/, ze_mem_dditable_t* table) {
  table->pfnAllocDevice = standin::AllocDevice;
  table->pfnAllocHost = standin::AllocHost;
  table->pfnFree = standin::Free;
  table->pfnGetAllocProperties = standin::GetAllocProperties;
  return ZE_RESULT_SUCCESS;
}
