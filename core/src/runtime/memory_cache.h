#ifndef TENON_RUNTIME_MEMORY_CACHE_H_
#define TENON_RUNTIME_MEMORY_CACHE_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>

#include "tenon/driver.h"

namespace tenon {

// Allocates from a driver, and keeps released blocks for later requests of the same size. A GPU's
// own allocator is slow, and freeing may wait for the device, so the driver is never called under
// the lock. Thread-safe.
class MemoryCache {
 public:
  // Keeps nothing for a device with host memory, whose driver can do better.
  MemoryCache(const TenonDriver& driver, TenonDevice* device, const TenonDeviceInfo& info);
  MemoryCache(const MemoryCache&) = delete;
  MemoryCache& operator=(const MemoryCache&) = delete;
  ~MemoryCache();

  TenonStatus Allocate(size_t size, void** memory);
  // No work may still use the memory.
  void Release(void* memory, size_t size) noexcept;
  // As the driver's `trim`, which this also calls.
  void Trim(uint64_t epoch, uint64_t keep_from);

 private:
  struct Block {
    void* memory;
    size_t size;
    uint64_t epoch;
  };
  using Blocks = std::list<Block>;
  using Lock = std::unique_lock<std::mutex>;

  // These let go of the lock while the driver works.
  void Free(Lock& lock, void* memory, size_t size);
  void FreeOldest(Lock& lock);
  void ShrinkTo(Lock& lock, size_t bytes);
  // Also counts what other threads are freeing, and waits for them if it must.
  void MakeRoom(Lock& lock, size_t spare_bytes);

  const TenonDriver& driver_;
  TenonDevice* device_;
  size_t device_bytes_;
  size_t capacity_;

  std::mutex mutex_;
  std::condition_variable freed_;
  Blocks idle_;  // the oldest first
  std::multimap<size_t, Blocks::iterator> idle_by_size_;
  size_t idle_bytes_ = 0;
  size_t used_bytes_ = 0;
  size_t freeing_bytes_ = 0;
  uint64_t epoch_ = 0;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_MEMORY_CACHE_H_
