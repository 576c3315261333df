// Gives back memory that is kept for reuse but no longer used. While devices are in use, one thread
// advances a clock of epochs, with which caches stamp their blocks. It ends once all is given back.
#ifndef TENON_RUNTIME_IDLE_MEMORY_H_
#define TENON_RUNTIME_IDLE_MEMORY_H_

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <set>
#include <vector>

#include "tenon/driver.h"

namespace tenon {

class Device;

class IdleMemory {
 public:
  static constexpr std::chrono::milliseconds kTick{500};
  // Everything goes after this many ticks in which no device was used.
  static constexpr int kMaxQuietTicks = 6;
  // Otherwise a block goes once it has been idle for this many epochs. An epoch is usually a tick.
  static constexpr uint64_t kMaxIdleEpochs = 16;
  // Within one long run nothing can be reused, so that says little about what the next step needs.
  static constexpr int kTicksPerEpochInLongRun = 8;

  static IdleMemory& Shared();

  void Add(Device& device);
  // Waits for a tick that is under way.
  void Remove(Device& device);

  // Says that a device is being used. It takes no lock.
  void Touch() noexcept {
    if (state_.load(std::memory_order_relaxed) != State::kTouched) Wake();
  }
  // Returns false if there is nothing more to do until the next `Touch`.
  bool Tick();
  // For good: a vendor's library must not be called while the process unloads it.
  void Stop();

  // For tests. With a period of zero no thread starts. There must be none when this is called.
  void SetPeriod(std::chrono::milliseconds period);
  bool is_asleep() const { return state_ == State::kAsleep; }

 private:
  enum class State : uint8_t { kAsleep, kWatching, kTouched };

  IdleMemory() = default;
  static void GuardForkAndExit();
  void Wake() noexcept;
  void Watch();
  bool DemandHasFallen();

  std::atomic<State> state_ = State::kAsleep;
  std::atomic<std::chrono::milliseconds> period_ = kTick;

  alignas(64) std::mutex mutex_;
  std::vector<Device*> devices_;
  std::set<const TenonDriver*> drivers_;
  bool stopped_ = false;
  uint64_t epoch_ = 0;
  int quiet_ticks_ = 0;
  int long_run_ticks_ = 0;
  size_t peak_since_heap_trim_ = 0;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_IDLE_MEMORY_H_
