#include "allocator.h"

#include <algorithm>
#include <string>

#include "error.h"
#include "level_zero.h"

namespace tenon::oneapi {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kMaxSpares = 1024;
constexpr size_t kSpareShare = 8;  // spares take at most an eighth of the memory

size_t BlockSize(size_t size) {
  return (std::max<size_t>(size, 1) + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

Allocator::~Allocator() {
  while (!spares_.empty()) FreeOldestSpare();
}

void* Allocator::Allocate(size_t size) {
  const std::scoped_lock lock(mutex_);
  void* memory = nullptr;
  ze::Result result = ze::Result::kOutOfDeviceMemory;
  if (size <= gpu_.memory_bytes) {
    const size_t block_size = BlockSize(size);
    const auto spare = std::ranges::find(spares_.rbegin(), spares_.rend(), block_size, &Block::size);
    if (spare != spares_.rend()) {
      memory = spare->memory;
      spare_bytes_ -= block_size;
      spares_.erase(std::next(spare).base());
      return memory;
    }
    result = AllocateNew(block_size, &memory);
    if (result != ze::Result::kSuccess && !spares_.empty()) {
      while (!spares_.empty()) FreeOldestSpare();
      result = AllocateNew(block_size, &memory);
    }
  }
  if (result == ze::Result::kOutOfDeviceMemory) {
    throw Error(TENON_RESOURCE_EXHAUSTED,
                "Out of memory on the GPU: cannot allocate " + std::to_string(size) +
                    " bytes. This process uses " + std::to_string(held_bytes_ - spare_bytes_) +
                    " of its " + std::to_string(gpu_.memory_bytes) + ".");
  }
  ze::Check(result, ze::Api().MemAllocDevice.name);
  return memory;
}

ze::Result Allocator::AllocateNew(size_t size, void** memory) {
  // Intel's driver may promise more than the card has, and then fail in some later launch.
  if (held_bytes_ + size > gpu_.memory_bytes) return ze::Result::kOutOfDeviceMemory;
  const ze::RelaxedLimitsDesc relaxed{.flags = ze::kRelaxMaxSize};
  const ze::AllocationDesc desc{.next = size > gpu_.max_allocation ? &relaxed : nullptr};
  const ze::Result result =
      ze::Api().MemAllocDevice.unchecked(context_, &desc, size, kAlignment, gpu_.handle, memory);
  if (result == ze::Result::kSuccess) held_bytes_ += size;
  return result;
}

void Allocator::Release(void* memory, size_t size) {
  const std::scoped_lock lock(mutex_);
  const Block block{memory, BlockSize(size)};
  const size_t limit = gpu_.memory_bytes / kSpareShare;
  // A block above the limit goes first, and so does not push the others out.
  spares_.insert(block.size > limit ? spares_.begin() : spares_.end(), block);
  spare_bytes_ += block.size;
  while (spares_.size() > kMaxSpares || spare_bytes_ > limit) FreeOldestSpare();
}

void Allocator::FreeOldestSpare() noexcept {
  const Block block = spares_.front();
  spares_.pop_front();
  ze::Api().MemFree.unchecked(context_, block.memory);
  spare_bytes_ -= block.size;
  held_bytes_ -= block.size;
}

bool Allocator::IsReachable(const void* address) const {
  if (address == nullptr) return false;
  ze::AllocationProperties properties{};
  ze::Api().MemGetAllocProperties(context_, address, &properties, nullptr);
  return properties.type != ze::kMemoryTypeUnknown;
}

}  // namespace tenon::oneapi
