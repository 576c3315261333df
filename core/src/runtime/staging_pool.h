#ifndef TENON_RUNTIME_STAGING_POOL_H_
#define TENON_RUNTIME_STAGING_POOL_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "tenon/driver.h"

namespace tenon {

// The host memory through which a device's copies go. It is pinned if the driver can do that.
// Pinning is slow and unpinning waits for the device, so blocks have only two sizes, and go back to
// the driver only in `Trim`. Thread-safe.
class StagingPool {
 public:
  static constexpr size_t kSmallBlockBytes = size_t{64} << 10U;
  static constexpr size_t kLargeBlockBytes = size_t{4} << 20U;
  static constexpr size_t kMaxBlocksOfEachSize = 128;

  StagingPool(const TenonDriver& driver, TenonDevice* device);
  StagingPool(const StagingPool&) = delete;
  StagingPool& operator=(const StagingPool&) = delete;
  ~StagingPool();

  bool is_pinned() const { return is_pinned_; }

  // A small block if that holds `size`, or else a large one. If the pool is used up or the driver
  // has no more, it waits for the oldest block from `ReturnAfter`, or else gives an empty one.
  std::span<std::byte> Take(size_t size);
  // No work may still use the block.
  void Return(std::span<std::byte> block) noexcept;
  // For a block that an upload reads until `event`, which must not depend on any kernel.
  void ReturnAfter(std::span<std::byte> block, std::shared_ptr<TenonEvent> event);
  // Frees the blocks that have been idle since before the epoch `keep_from`.
  void Trim(uint64_t epoch, uint64_t keep_from);

 private:
  struct IdleBlock {
    std::byte* memory;
    uint64_t epoch;
  };
  struct PendingBlock {
    std::byte* memory;
    std::shared_ptr<TenonEvent> event;
  };
  struct SizeClass {
    size_t bytes;
    size_t blocks = 0;
    std::vector<IdleBlock> idle;       // the oldest first
    std::deque<PendingBlock> pending;  // the oldest first
    bool refused = false;  // a failure to pin is slow too, so it stands until the next trim
  };

  SizeClass& ClassOf(size_t size) { return classes_[size <= kSmallBlockBytes ? 0 : 1]; }
  // Makes the blocks of finished uploads idle. The caller holds `mutex_`.
  void CollectFinished(SizeClass& size_class);
  std::byte* Allocate(size_t size) const;
  void Free(std::byte* memory, size_t size) const;

  const TenonDriver& driver_;
  TenonDevice* device_;
  bool is_pinned_;

  std::mutex mutex_;
  std::array<SizeClass, 2> classes_{{{kSmallBlockBytes}, {kLargeBlockBytes}}};
  uint64_t epoch_ = 0;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_STAGING_POOL_H_
