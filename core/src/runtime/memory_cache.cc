#include "runtime/memory_cache.h"

#include <algorithm>
#include <iterator>

namespace tenon {
namespace {

constexpr size_t kMostIdleBlocks = 4096;
// For a device that does not say how much memory it has.
constexpr size_t kDefaultCapacity = size_t{256} << 20U;

size_t CapacityOf(const TenonDeviceInfo& info) {
  if ((info.flags & TENON_DEVICE_HOST_MEMORY) != 0) return 0;
  return info.memory_bytes != 0 ? info.memory_bytes / 4 : kDefaultCapacity;
}

}  // namespace

MemoryCache::MemoryCache(const TenonDriver& driver, TenonDevice* device,
                         const TenonDeviceInfo& info)
    : driver_(driver),
      device_(device),
      device_bytes_(info.memory_bytes),
      capacity_(CapacityOf(info)) {}

MemoryCache::~MemoryCache() { ShrinkTo(0); }

TenonStatus MemoryCache::Allocate(size_t size, void** memory) {
  if (capacity_ == 0) return driver_.allocate(device_, size, memory);
  const std::scoped_lock lock(mutex_);
  if (const auto [first, last] = idle_by_size_.equal_range(size); first != last) {
    // The newest, so that spare blocks grow old and leave.
    const auto newest = std::prev(last);
    *memory = newest->second->memory;
    idle_.erase(newest->second);
    idle_by_size_.erase(newest);
    idle_bytes_ -= size;
    used_bytes_ += size;
    return TENON_OK;
  }
  // Some drivers grant more than the device has, and then page or fail later.
  if (device_bytes_ != 0) ShrinkTo(device_bytes_ - std::min(device_bytes_, used_bytes_ + size));
  TenonStatus status = driver_.allocate(device_, size, memory);
  if (status == TENON_RESOURCE_EXHAUSTED && !idle_.empty()) {
    ShrinkTo(0);
    status = driver_.allocate(device_, size, memory);
  }
  if (status == TENON_OK) used_bytes_ += size;
  return status;
}

void MemoryCache::Release(void* memory, size_t size) noexcept {
  if (capacity_ == 0) return driver_.release(device_, memory, size);
  const std::scoped_lock lock(mutex_);
  used_bytes_ -= size;
  if (size > capacity_) return driver_.release(device_, memory, size);
  idle_by_size_.emplace(size, idle_.insert(idle_.end(), {memory, size, epoch_}));
  idle_bytes_ += size;
  ShrinkTo(capacity_);
}

void MemoryCache::Trim(uint64_t epoch, uint64_t keep_from) {
  {
    const std::scoped_lock lock(mutex_);
    epoch_ = epoch;
  }
  while (true) {
    // One block at a time, so that a caller never waits for them all.
    const std::scoped_lock lock(mutex_);
    if (idle_.empty() || idle_.front().epoch >= keep_from) break;
    ReleaseOldest();
  }
  if (driver_.struct_size >= offsetof(TenonDriver, trim) + sizeof(void*) &&
      driver_.trim != nullptr) {
    driver_.trim(device_, epoch, keep_from);
  }
}

void MemoryCache::ShrinkTo(size_t bytes) {
  while (idle_bytes_ > bytes || idle_.size() > kMostIdleBlocks) ReleaseOldest();
}

void MemoryCache::ReleaseOldest() {
  const Block oldest = idle_.front();
  // Equal keys stay in the order of their insertion.
  idle_by_size_.erase(idle_by_size_.lower_bound(oldest.size));
  idle_.pop_front();
  idle_bytes_ -= oldest.size;
  driver_.release(device_, oldest.memory, oldest.size);
}

}  // namespace tenon
