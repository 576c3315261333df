#include "runtime/idle_memory.h"

#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "runtime/device.h"

namespace tenon {
namespace {

constexpr size_t kMinFallInDemand = size_t{32} << 20U;

// Small arrays and temporary copies come from malloc, which by itself returns only its heap's top.
void TrimHeap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

IdleMemory& IdleMemory::Shared() {
  // Never destroyed: arrays may outlive static objects.
  static auto* const shared = new IdleMemory;
  return *shared;
}

void IdleMemory::Add(Device& device) {
  std::unique_lock lock(mutex_);
  if (drivers_.insert(&device.hardware()->driver()).second) {
    lock.unlock();  // `fork` holds the list of its handlers while it waits for this lock
    GuardForkAndExit();
    lock.lock();
  }
  devices_.push_back(&device);
  // Only to tell it the epoch.
  device.TrimArenas(epoch_, 0);
  device.TrimCache(epoch_, 0);
}

void IdleMemory::Remove(Device& device) {
  const std::scoped_lock lock(mutex_);
  std::erase(devices_, &device);
}

// Done again for each driver, since the newest handlers run first, and a tick must end before the
// driver's own handlers take its locks or shut it down.
void IdleMemory::GuardForkAndExit() {
  static thread_local int entered = 0;
  const auto before = [] {
    if (entered++ == 0) Shared().mutex_.lock();
  };
  const auto after = [] {
    if (--entered == 0) Shared().mutex_.unlock();
  };
  const auto in_child = [] {
    Shared().state_ = State::kAsleep;
    if (--entered == 0) Shared().mutex_.unlock();
  };
  pthread_atfork(before, after, in_child);
  std::atexit([] { Shared().Stop(); });
}

void IdleMemory::Stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
}

void IdleMemory::SetPeriod(std::chrono::milliseconds period) {
  period_ = period;
  state_ = State::kAsleep;
}

void IdleMemory::Wake() noexcept {
  if (state_.exchange(State::kTouched) != State::kAsleep || period_.load().count() == 0) return;
  // Signals belong to the application's threads.
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  try {
    std::thread([this] { Watch(); }).detach();
  } catch (const std::exception&) {
    state_ = State::kAsleep;  // the next use tries again
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

void IdleMemory::Watch() {
  pthread_setname_np(pthread_self(), "tenon-trim");
  while (true) {
    std::this_thread::sleep_for(period_.load());
    State untouched = State::kWatching;
    if (!Tick() && state_.compare_exchange_strong(untouched, State::kAsleep)) return;
  }
}

bool IdleMemory::Tick() {
  const std::scoped_lock lock(mutex_);
  State expected = State::kTouched;
  const bool touched = state_.compare_exchange_strong(expected, State::kWatching);
  if (stopped_) return false;
  const bool running = std::ranges::any_of(devices_, &Device::IsRunning);
  quiet_ticks_ = touched || running ? 0 : std::min(quiet_ticks_ + 1, kMaxQuietTicks);
  if (running && !touched && ++long_run_ticks_ < kTicksPerEpochInLongRun) return true;
  long_run_ticks_ = 0;

  ++epoch_;
  const bool quiet = quiet_ticks_ == kMaxQuietTicks;
  const uint64_t keep_from = epoch_ - (quiet ? 0 : std::min(epoch_, kMaxIdleEpochs));
  // Arenas first, as they go to a cache that several devices may share.
  for (Device* device : devices_) device->TrimArenas(epoch_, keep_from);
  for (Device* device : devices_) device->TrimCache(epoch_, quiet ? UINT64_MAX : keep_from);
  if (quiet) peak_since_heap_trim_ = 0;
  if (quiet || (epoch_ % kMaxIdleEpochs == 0 && DemandHasFallen())) TrimHeap();
  return !quiet;
}

// A steady loop would only fault the heap's free pages in again.
bool IdleMemory::DemandHasFallen() {
  size_t peak = 0;
  for (const Device* device : devices_) {
    AllocationStats& stats = device->hardware()->stats();
    peak += stats.recent_peak_bytes.exchange(stats.bytes_in_use);
  }
  const bool fallen = peak + kMinFallInDemand <= peak_since_heap_trim_;
  peak_since_heap_trim_ = fallen ? peak : std::max(peak, peak_since_heap_trim_);
  return fallen;
}

}  // namespace tenon
