// Memory for arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace tenon::cpu {

// Small blocks come from malloc. Large ones are kept for reuse when they are released, up to a
// bound, because faulting in fresh pages costs more than most kernels do.
class Allocator {
 public:
  explicit Allocator(uint64_t memory_bytes);
  ~Allocator();
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  // Aligned to 64 bytes.
  void* Allocate(size_t size);
  void Release(void* memory);
  // As `trim` in the driver's table.
  void Trim(uint64_t epoch, uint64_t keep_from);

  size_t idle_bytes();
  std::mutex& mutex() { return mutex_; }

 private:
  // A copy sits just before the pointer that the caller gets.
  struct Block {
    std::byte* base;
    size_t size;
  };

  struct IdleBlock : Block {
    uint64_t epoch;
  };

  static Block Obtain(size_t size);
  static void Free(Block block);
  static void* Stamp(Block block, size_t offset);
  void* AllocateLarge(size_t size);
  void ShrinkTo(size_t bytes, size_t blocks);
  [[noreturn]] void Exhausted(size_t size) const;

  const uint64_t memory_bytes_;
  std::mutex mutex_;
  std::vector<IdleBlock> idle_;  // oldest first
  size_t idle_bytes_ = 0;
  size_t live_bytes_ = 0;
  uint64_t epoch_ = 0;
  uint32_t next_colour_ = 0;
};

}  // namespace tenon::cpu
