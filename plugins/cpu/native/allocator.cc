#include "allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <string>

#include "align.h"
#include "tenon/guard.h"

namespace tenon::cpu {
namespace {

constexpr size_t kLarge = 32 << 10;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kMaxIdleBytes = size_t{4} << 30;
constexpr size_t kMaxIdleBlocks = 1024;
constexpr size_t kHeaderRoom = 2 * kCacheLine;

// Arrays of one size would otherwise start at the same place in a page, and so compete for the
// same cache sets. In a huge page the second-level cache's sets are predictable too.
constexpr uint32_t kColours = 16;
constexpr size_t ColourStep(size_t size) { return size < kHugePage ? 256 : 4096 + 256; }

// Eight sizes to each doubling, so that nearly equal requests share blocks.
size_t SizeClass(size_t size) { return RoundUp(size, std::bit_floor(size) / 8); }

}  // namespace

Allocator::Allocator(uint64_t memory_bytes) : memory_bytes_(memory_bytes) {
  idle_.reserve(kMaxIdleBlocks + 1);  // so that releasing cannot fail
}

Allocator::~Allocator() { ShrinkTo(0, 0); }

void* Allocator::Allocate(size_t size) {
  if (size >= kLarge - kHeaderRoom) return AllocateLarge(size);
  const Block block = Obtain(size + kHeaderRoom);
  if (block.base == nullptr) Exhausted(size);
  return Stamp(block, 0);
}

void* Allocator::AllocateLarge(size_t size) {
  if (size > memory_bytes_) Exhausted(size);
  const size_t padded = SizeClass(size + kHeaderRoom + kColours * ColourStep(size));
  const std::scoped_lock lock(mutex_);
  // Linux would promise more than it has, and kill the process when the pages are touched.
  if (live_bytes_ + size > memory_bytes_) Exhausted(size);

  Block block{};
  const auto match = std::find_if(idle_.rbegin(), idle_.rend(),
                                  [&](const Block& idle) { return idle.size == padded; });
  if (match != idle_.rend()) {
    block = {match->base, match->size};
    idle_.erase(std::next(match).base());
    idle_bytes_ -= padded;
  } else {
    ShrinkTo((memory_bytes_ - live_bytes_ - size) / 2, kMaxIdleBlocks);
    block = Obtain(padded);
    if (block.base == nullptr) {
      ShrinkTo(0, 0);
      block = Obtain(padded);
    }
    if (block.base == nullptr) Exhausted(size);
  }
  live_bytes_ += padded;
  next_colour_ = (next_colour_ + 7) % kColours;
  return Stamp(block, next_colour_ * ColourStep(size));
}

void Allocator::Release(void* memory) {
  if (memory == nullptr) return;
  Block block{};
  std::memcpy(&block, static_cast<std::byte*>(memory) - sizeof(block), sizeof(block));
  if (block.size < kLarge) {
    Free(block);
    return;
  }
  const size_t bound = std::min<size_t>(memory_bytes_ / 8, kMaxIdleBytes);
  const std::scoped_lock lock(mutex_);
  live_bytes_ -= block.size;
  if (block.size > bound) {
    Free(block);
    return;
  }
  idle_.push_back({block, epoch_});
  idle_bytes_ += block.size;
  ShrinkTo(bound, kMaxIdleBlocks);
}

void Allocator::Trim(uint64_t epoch, uint64_t keep_from) {
  std::unique_lock lock(mutex_);
  epoch_ = epoch;
  while (!idle_.empty() && idle_.front().epoch < keep_from) {
    const IdleBlock oldest = idle_.front();
    idle_.erase(idle_.begin());
    idle_bytes_ -= oldest.size;
    lock.unlock();  // unmapping is slow, and programs may be running
    Free(oldest);
    lock.lock();
  }
}

size_t Allocator::idle_bytes() {
  const std::scoped_lock lock(mutex_);
  return idle_bytes_;
}

void Allocator::ShrinkTo(size_t bytes, size_t blocks) {
  auto kept = idle_.begin();
  for (; idle_bytes_ > bytes || static_cast<size_t>(idle_.end() - kept) > blocks; ++kept) {
    idle_bytes_ -= kept->size;
    Free(*kept);
  }
  idle_.erase(idle_.begin(), kept);
}

Allocator::Block Allocator::Obtain(size_t size) {
  if (size < kHugePage) return {static_cast<std::byte*>(std::malloc(size)), size};
  void* mapping =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return {};
  auto* start = static_cast<std::byte*>(mapping);
  std::byte* base = AlignUp(start, kHugePage);
  if (base != start) munmap(start, base - start);
  munmap(base + size, start + kHugePage - base);
  madvise(base, size, MADV_HUGEPAGE);
  return {base, size};
}

void Allocator::Free(Block block) {
  if (block.size < kHugePage) {
    std::free(block.base);
  } else {
    munmap(block.base, block.size);
  }
}

void* Allocator::Stamp(Block block, size_t offset) {
  std::byte* memory = AlignUp(block.base + sizeof(block), kCacheLine) + offset;
  std::memcpy(memory - sizeof(block), &block, sizeof(block));
  return memory;
}

void Allocator::Exhausted(size_t size) const {
  throw driver::Error(TENON_RESOURCE_EXHAUSTED, "Out of memory allocating " + std::to_string(size) +
                                                    " bytes; this process may use " +
                                                    std::to_string(memory_bytes_) + " in all");
}

}  // namespace tenon::cpu
