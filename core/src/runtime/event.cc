#include "runtime/event.h"

#include <utility>

namespace tenon {

void Event::Complete(Outcome outcome) {
  std::vector<Callback> callbacks;
  {
    // Notifies under the lock, because a waiter may destroy an event that has no callbacks.
    const std::scoped_lock lock(mutex_);
    outcome_ = std::move(outcome);
    complete_ = true;
    callbacks.swap(callbacks_);
    changed_.notify_all();
  }
  for (const Callback& callback : callbacks) callback(outcome_);
}

bool Event::IsComplete() {
  const std::scoped_lock lock(mutex_);
  return complete_;
}

const Outcome& Event::Wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return complete_; });
  return outcome_;
}

bool Event::WaitFor(std::chrono::milliseconds longest) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, longest, [&] { return complete_; });
}

void Event::OnComplete(Callback callback) {
  std::unique_lock lock(mutex_);
  if (!complete_) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback(outcome_);
}

void Await(const EventPtr& event) {
  if (event == nullptr) return;
  if (const Outcome& outcome = event->Wait()) throw Error(*outcome);
}

bool WaitUnlessStopped(const EventPtr& event, const volatile int32_t* stop) {
  // A signal handler sets the flag, and cannot notify.
  constexpr std::chrono::milliseconds kPollingPeriod{20};
  while (event != nullptr && !event->WaitFor(kPollingPeriod)) {
    if (stop != nullptr && __atomic_load_n(stop, __ATOMIC_RELAXED) != 0) return false;
  }
  return true;
}

}  // namespace tenon
