#pragma once

#include <cstddef>
#include <deque>
#include <mutex>

#include "gpus.h"

namespace tenon::oneapi {

// Device memory. Each allocation by Level Zero is a call into the kernel, and a program asks for
// the same sizes on every run, so released blocks are kept for a while.
class Allocator {
 public:
  Allocator(const Gpu& gpu, ze::Context context) : gpu_(gpu), context_(context) {}
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  ~Allocator();

  void* Allocate(size_t size);
  void Release(void* memory, size_t size);
  // Whether a kernel can be given this address.
  [[nodiscard]] bool IsReachable(const void* address) const;

 private:
  struct Block {
    void* memory;
    size_t size;
  };

  ze::Result AllocateNew(size_t size, void** memory);
  void FreeOldestSpare() noexcept;

  const Gpu& gpu_;
  ze::Context context_;
  std::mutex mutex_;
  std::deque<Block> spares_;  // oldest first
  size_t spare_bytes_ = 0;
  size_t held_bytes_ = 0;  // spares included
};

}  // namespace tenon::oneapi
