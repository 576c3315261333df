#pragma once

#include <memory>

#include "device.h"

namespace tenon::oneapi {

// An immediate command list: work starts as it is appended, and runs in order. One thread uses it
// at a time.
class Stream {
 public:
  explicit Stream(Device& device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] Device& device() const { return device_; }
  [[nodiscard]] ze::CommandList list() const { return list_.get(); }

  void Copy(void* to, const void* from, size_t size);
  std::shared_ptr<Event> Record() { return device_.events().Record(list()); }
  void WaitFor(std::shared_ptr<Event> event) { device_.events().Record(list(), std::move(event)); }

 private:
  Device& device_;
  ze::Owned<ze::CommandList> list_;
};

}  // namespace tenon::oneapi
