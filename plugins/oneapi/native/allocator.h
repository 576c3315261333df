#pragma once

#include <cstddef>
#include <mutex>

#include "gpus.h"

namespace tenon::oneapi {

// Device memory and pinned host memory, straight from Level Zero. It is the core that keeps
// released blocks for reuse.
class Allocator {
 public:
  Allocator(const Gpu& gpu, ze::Context context) : gpu_(gpu), context_(context) {}

  void* Allocate(size_t size);
  void Release(void* memory, size_t size);
  void* AllocatePinned(size_t size);
  void ReleasePinned(void* memory);

 private:
  const Gpu& gpu_;
  ze::Context context_;
  std::mutex mutex_;
  size_t used_bytes_ = 0;
};

}  // namespace tenon::oneapi
