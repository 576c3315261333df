#include "events.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace tenon::oneapi {
namespace {

constexpr uint32_t kEventsPerPool = 256;
constexpr size_t kReuseAttempts = 4;

}  // namespace

bool Event::IsComplete() {
  if (seen_complete_) return true;
  const ze::Result result = ze::Api().EventQueryStatus.unchecked(handle());
  if (result == ze::Result::kNotReady) return false;
  ze::Check(result, ze::Api().EventQueryStatus.name);
  seen_complete_ = true;
  return true;
}

void Event::Wait() {
  if (seen_complete_) return;
  ze::Api().EventHostSynchronize(handle(), std::numeric_limits<uint64_t>::max());
  seen_complete_ = true;
}

std::shared_ptr<Event> EventPool::Record(ze::CommandList list, std::shared_ptr<Event> awaited) {
  std::shared_ptr<Event> event = Acquire();
  ze::Event wait = awaited ? awaited->handle() : nullptr;
  const auto& append = ze::Api().CommandListAppendBarrier;
  const ze::Result result =
      append.unchecked(list, event->handle(), awaited ? 1 : 0, awaited ? &wait : nullptr);
  // An event that was never appended is free at once.
  event->seen_complete_ = result != ze::Result::kSuccess;
  event->awaited_ = std::move(awaited);
  ze::Check(result, append.name);
  return event;
}

std::shared_ptr<Event> EventPool::Acquire() {
  const std::scoped_lock lock(mutex_);
  for (size_t attempt = 0; attempt < std::min(kReuseAttempts, events_.size()); ++attempt) {
    events_.splice(events_.end(), events_, events_.begin());
    const std::shared_ptr<Event>& event = events_.back();
    if (event.use_count() == 1 && event->IsComplete()) {
      ze::Api().EventHostReset(event->handle());
      return event;
    }
  }
  return events_.emplace_back(Create());
}

std::shared_ptr<Event> EventPool::Create() {
  if (events_.size() == pools_.size() * kEventsPerPool) {
    const ze::EventPoolDesc desc{.flags = ze::kEventPoolHostVisible, .count = kEventsPerPool};
    pools_.push_back(
        ze::Create<ze::EventPool>(ze::Api().EventPoolCreate, context_, &desc, 1U, &device_));
  }
  const ze::EventDesc desc{.index = static_cast<uint32_t>(events_.size() % kEventsPerPool),
                           .signal = ze::kEventScopeHost,
                           .wait = ze::kEventScopeHost};
  return std::make_shared<Event>(
      ze::Create<ze::Event>(ze::Api().EventCreate, pools_.back().get(), &desc));
}

}  // namespace tenon::oneapi
