#pragma once

#include "allocator.h"
#include "events.h"
#include "gpus.h"
#include "level_zero.h"

namespace tenon::oneapi {

// An open GPU, with a context of its own. It outlives its streams, modules and memory.
class Device {
 public:
  explicit Device(const Gpu& gpu);

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] ze::Device handle() const { return gpu_.handle; }
  [[nodiscard]] ze::Context context() const { return context_.get(); }
  Allocator& allocator() { return allocator_; }
  EventPool& events() { return events_; }

 private:
  const Gpu& gpu_;
  ze::Owned<ze::Context> context_;
  Allocator allocator_;
  EventPool events_;
};

// Whether this process has ever opened it.
bool WasOpened(const Gpu& gpu);

}  // namespace tenon::oneapi
