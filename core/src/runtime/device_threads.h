#ifndef TENON_RUNTIME_DEVICE_THREADS_H_
#define TENON_RUNTIME_DEVICE_THREADS_H_

#include <sched.h>

#include <chrono>
#include <cstddef>
#include <functional>

namespace tenon {

// Calls `task` with each number below `count`, all at once, since they wait for each other. The
// caller takes number 0. `task` must not throw. If threads cannot be had, this throws before any
// call.
void RunSideBySide(size_t count, const std::function<void(size_t)>& task);

// Whether `done` comes true sooner than a sleep would end. Devices may outnumber the cores, so the
// core is offered to others meanwhile.
template <typename Done>
bool HappensSoon(const Done& done) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kPatience(100);
  for (const Clock::time_point end = Clock::now() + kPatience; !done(); sched_yield()) {
    if (Clock::now() > end) return false;
  }
  return true;
}

}  // namespace tenon

#endif  // TENON_RUNTIME_DEVICE_THREADS_H_
