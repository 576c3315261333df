#ifndef TENON_RUNTIME_PACE_H_
#define TENON_RUNTIME_PACE_H_

#include <atomic>
#include <chrono>
#include <memory>

#include "cache/program.h"

namespace tenon {

class Device;

// Predicts whether a program's next call is worth handing to another thread. Threads may race to
// update it, which costs at most a wrong guess.
class Pace {
 public:
  using Clock = std::chrono::steady_clock;

  // Handing a call over and back wakes two threads, which takes about a tenth of this.
  static constexpr std::chrono::milliseconds kMinLongRun{1};
  // Beside this, the hand-over is lost in the noise, so the caller's habits are not asked.
  static constexpr std::chrono::milliseconds kMinAlwaysQueued{20};

  explicit Pace(const Program& program);

  Clock::duration expected() const { return expected_.load(std::memory_order_relaxed); }
  bool is_long() const { return expected() >= kMinLongRun; }
  // Whether it is long, and its caller is likely to have something to do meanwhile.
  bool gains_from_queueing() const;

  void RecordRun(Clock::duration took, bool calls_host = false);

  // A burst is a thread's long calls with next to nothing between them. If it ends in a wait, and
  // used one device, the thread had no use for the time that queueing would give it.
  static void RecordCall();
  static void RecordReturn(const std::shared_ptr<Pace>& pace, const Device* device);
  // The calling thread asks whether some array is ready, as it does to wait for it.
  static void RecordWait();

 private:
  static void EndBurst(bool had_other_work);

  std::atomic<Clock::duration> expected_;
  std::atomic<Clock::duration> last_run_{Clock::duration::min()};
  std::atomic<int> idle_bursts_ = 0;  // how many in a row had no other work
};

}  // namespace tenon

#endif  // TENON_RUNTIME_PACE_H_
