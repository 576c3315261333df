#include "runtime/staging_pool.h"

#include <new>
#include <utility>

#include "base/array_type.h"
#include "runtime/driver_table.h"

namespace tenon {

StagingPool::StagingPool(const TenonDriver& driver, TenonDevice* device)
    : driver_(driver),
      device_(device),
      is_pinned_(Offers(driver, &TenonDriver::allocate_pinned) &&
                 Offers(driver, &TenonDriver::release_pinned)) {
  // So that `Return` never allocates.
  for (SizeClass& size_class : classes_) size_class.idle.reserve(kMaxBlocksOfEachSize);
}

StagingPool::~StagingPool() {
  for (const SizeClass& size_class : classes_) {
    for (const IdleBlock& block : size_class.idle) Free(block.memory, size_class.bytes);
    // Each upload's `StagedChunk` kept the device open, and waited for the event.
    for (const PendingBlock& block : size_class.pending) Free(block.memory, size_class.bytes);
  }
}

std::span<std::byte> StagingPool::Take(size_t size) {
  SizeClass& size_class = ClassOf(size);
  std::unique_lock lock(mutex_);
  CollectFinished(size_class);
  if (!size_class.idle.empty()) {
    // The newest, so that spare blocks grow old and leave.
    std::byte* const memory = size_class.idle.back().memory;
    size_class.idle.pop_back();
    return {memory, size_class.bytes};
  }
  if (!size_class.refused && size_class.blocks < kMaxBlocksOfEachSize) {
    ++size_class.blocks;
    lock.unlock();
    if (std::byte* const memory = Allocate(size_class.bytes)) return {memory, size_class.bytes};
    lock.lock();
    --size_class.blocks;
    size_class.refused = true;
  }
  if (size_class.pending.empty()) return {};
  const PendingBlock oldest = std::move(size_class.pending.front());
  size_class.pending.pop_front();
  lock.unlock();
  driver_.event_wait(oldest.event.get());  // the upload reports a failure itself
  return {oldest.memory, size_class.bytes};
}

void StagingPool::Return(std::span<std::byte> block) noexcept {
  const std::scoped_lock lock(mutex_);
  ClassOf(block.size()).idle.push_back({block.data(), epoch_});
}

void StagingPool::ReturnAfter(std::span<std::byte> block, std::shared_ptr<TenonEvent> event) {
  const std::scoped_lock lock(mutex_);
  ClassOf(block.size()).pending.push_back({block.data(), std::move(event)});
}

void StagingPool::CollectFinished(SizeClass& size_class) {
  for (; !size_class.pending.empty(); size_class.pending.pop_front()) {
    const PendingBlock& oldest = size_class.pending.front();
    int32_t complete = 0;
    if (driver_.event_query(oldest.event.get(), &complete) != TENON_OK || complete == 0) return;
    size_class.idle.push_back({oldest.memory, epoch_});
  }
}

void StagingPool::Trim(uint64_t epoch, uint64_t keep_from) {
  std::unique_lock lock(mutex_);
  for (SizeClass& size_class : classes_) CollectFinished(size_class);
  epoch_ = epoch;
  for (SizeClass& size_class : classes_) {
    size_class.refused = false;
    while (!size_class.idle.empty() && size_class.idle.front().epoch < keep_from) {
      std::byte* const oldest = size_class.idle.front().memory;
      size_class.idle.erase(size_class.idle.begin());
      lock.unlock();
      Free(oldest, size_class.bytes);
      lock.lock();
      --size_class.blocks;
    }
  }
}

std::byte* StagingPool::Allocate(size_t size) const {
  void* memory = nullptr;
  if (!is_pinned_) {
    memory = operator new(size, std::align_val_t{kAlignment}, std::nothrow);
  } else if (driver_.allocate_pinned(device_, size, &memory) != TENON_OK) {
    return nullptr;
  }
  return static_cast<std::byte*>(memory);
}

void StagingPool::Free(std::byte* memory, size_t size) const {
  if (is_pinned_) {
    driver_.release_pinned(device_, memory, size);
  } else {
    operator delete(memory, std::align_val_t{kAlignment});
  }
}

}  // namespace tenon
