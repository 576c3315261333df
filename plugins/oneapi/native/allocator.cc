#include "allocator.h"

#include <algorithm>
#include <string>

#include "level_zero.h"
#include "tenon/guard.h"

namespace tenon::oneapi {
namespace {

constexpr size_t kAlignment = 64;

}  // namespace

void* Allocator::Allocate(size_t size) {
  const std::scoped_lock lock(mutex_);
  const auto& allocate = ze::Api().MemAllocDevice;
  void* memory = nullptr;
  ze::Result result = ze::Result::kOutOfDeviceMemory;
  // Intel's driver may promise more than the card has, and then fail in some later launch.
  if (size <= gpu_.memory_bytes - used_bytes_) {
    const ze::RelaxedLimitsDesc relaxed{.flags = ze::kRelaxMaxSize};
    const ze::AllocationDesc desc{.next = size > gpu_.max_allocation ? &relaxed : nullptr};
    result = allocate.unchecked(context_, &desc, std::max<size_t>(size, 1), kAlignment, gpu_.handle,
                                &memory);
  }
  if (result == ze::Result::kOutOfDeviceMemory) {
    throw driver::Error(TENON_RESOURCE_EXHAUSTED,
                        "Out of memory on the GPU: cannot allocate " + std::to_string(size) +
                            " bytes. This process uses " + std::to_string(used_bytes_) +
                            " of its " + std::to_string(gpu_.memory_bytes) + ".");
  }
  ze::Check(result, allocate.name);
  used_bytes_ += size;
  return memory;
}

void Allocator::Release(void* memory, size_t size) {
  ze::Api().MemFree.unchecked(context_, memory);  // slow, so outside the lock
  const std::scoped_lock lock(mutex_);
  used_bytes_ -= size;
}

void* Allocator::AllocatePinned(size_t size) {
  const ze::HostAllocationDesc desc{};
  void* memory = nullptr;
  ze::Api().MemAllocHost(context_, &desc, std::max<size_t>(size, 1), kAlignment, &memory);
  return memory;
}

void Allocator::ReleasePinned(void* memory) { ze::Api().MemFree.unchecked(context_, memory); }

}  // namespace tenon::oneapi
