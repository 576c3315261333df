#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "level_zero.h"

namespace tenon::oneapi {

// A point in a stream.
class Event {
 public:
  explicit Event(ze::Owned<ze::Event> handle) : handle_(std::move(handle)) {}

  [[nodiscard]] ze::Event handle() const { return handle_.get(); }
  bool IsComplete();
  void Wait();

 private:
  friend class EventPool;

  ze::Owned<ze::Event> handle_;
  std::atomic<bool> seen_complete_ = false;
  // What the stream waits for at this point, which must not be reset until it has got past.
  std::shared_ptr<Event> awaited_;
};

// Makes events, and uses each again once it is complete and nobody holds it.
class EventPool {
 public:
  EventPool(ze::Context context, ze::Device device) : context_(context), device_(device) {}

  // Marks the end of `list`, which first waits for `awaited` if there is one.
  std::shared_ptr<Event> Record(ze::CommandList list, std::shared_ptr<Event> awaited = nullptr);

 private:
  std::shared_ptr<Event> Acquire();
  std::shared_ptr<Event> Create();

  ze::Context context_;
  ze::Device device_;
  std::mutex mutex_;
  std::vector<ze::Owned<ze::EventPool>> pools_;
  std::list<std::shared_ptr<Event>> events_;  // in the order in which to try them
};

}  // namespace tenon::oneapi
