#include "runtime/memory_cache.h"

#include <algorithm>
#include <iterator>

#include "runtime/driver_table.h"

namespace tenon {
namespace {

constexpr size_t kMaxIdleBlocks = 4096;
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

MemoryCache::~MemoryCache() {
  for (const Block& block : idle_) driver_.release(device_, block.memory, block.size);
}

TenonStatus MemoryCache::Allocate(size_t size, void** memory) {
  if (capacity_ == 0) return driver_.allocate(device_, size, memory);
  Lock lock(mutex_);
  used_bytes_ += size;
  if (const auto [first, last] = idle_by_size_.equal_range(size); first != last) {
    // The newest, so that spare blocks grow old and leave.
    const auto newest = std::prev(last);
    *memory = newest->second->memory;
    idle_.erase(newest->second);
    idle_by_size_.erase(newest);
    idle_bytes_ -= size;
    return TENON_OK;
  }
  // Some drivers grant more than the device has, and then page or fail later.
  if (device_bytes_ != 0) MakeRoom(lock, device_bytes_ - std::min(device_bytes_, used_bytes_));
  const auto allocate = [&] {
    lock.unlock();
    const TenonStatus status = driver_.allocate(device_, size, memory);
    lock.lock();
    return status;
  };
  TenonStatus status = allocate();
  if (status == TENON_RESOURCE_EXHAUSTED) {
    MakeRoom(lock, 0);
    status = allocate();
  }
  if (status != TENON_OK) used_bytes_ -= size;
  return status;
}

void MemoryCache::Release(void* memory, size_t size) noexcept {
  if (capacity_ == 0) return driver_.release(device_, memory, size);
  Lock lock(mutex_);
  used_bytes_ -= size;
  if (size > capacity_) return Free(lock, memory, size);
  idle_by_size_.emplace(size, idle_.insert(idle_.end(), {memory, size, epoch_}));
  idle_bytes_ += size;
  ShrinkTo(lock, capacity_);
}

void MemoryCache::Trim(uint64_t epoch, uint64_t keep_from) {
  {
    Lock lock(mutex_);
    epoch_ = epoch;
    while (!idle_.empty() && idle_.front().epoch < keep_from) FreeOldest(lock);
  }
  if (Offers(driver_, &TenonDriver::trim)) driver_.trim(device_, epoch, keep_from);
}

void MemoryCache::Free(Lock& lock, void* memory, size_t size) {
  freeing_bytes_ += size;
  lock.unlock();
  driver_.release(device_, memory, size);
  lock.lock();
  freeing_bytes_ -= size;
  freed_.notify_all();
}

void MemoryCache::FreeOldest(Lock& lock) {
  const Block oldest = idle_.front();
  // Equal keys stay in the order of their insertion.
  idle_by_size_.erase(idle_by_size_.lower_bound(oldest.size));
  idle_.pop_front();
  idle_bytes_ -= oldest.size;
  Free(lock, oldest.memory, oldest.size);
}

void MemoryCache::ShrinkTo(Lock& lock, size_t bytes) {
  while (idle_bytes_ > bytes || idle_.size() > kMaxIdleBlocks) FreeOldest(lock);
}

void MemoryCache::MakeRoom(Lock& lock, size_t spare_bytes) {
  ShrinkTo(lock, spare_bytes);
  freed_.wait(lock,
              [&] { return freeing_bytes_ == 0 || idle_bytes_ + freeing_bytes_ <= spare_bytes; });
}

}  // namespace tenon
