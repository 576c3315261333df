#include "runtime/pace.h"

#include <algorithm>
#include <vector>

#include "cache/executable.h"
#include "runtime/call_queue.h"

namespace tenon {
namespace {

// Of a few cores. They only have to tell microseconds from milliseconds, and only once.
constexpr double kFlopsPerSecond = 1e11;
constexpr double kBytesPerSecond = 2e10;
// A first run also faults its memory in and computes constants. One with callbacks says nothing,
// since they may import and compile for any time.
constexpr int kFirstRunSlowdown = 8;
constexpr std::chrono::microseconds kMaxGapInBurst{250};
// The last call of every loop is waited for at once, so one says nothing.
constexpr int kMinIdleBursts = 2;

struct Burst {
  std::vector<std::shared_ptr<Pace>> calls;
  const Device* device = nullptr;
  bool has_several_devices = false;
  Pace::Clock::time_point last_return;

  bool has_paused() const { return Pace::Clock::now() - last_return > kMaxGapInBurst; }
};
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): constinit runs no code
constinit thread_local Burst burst{};

Pace::Clock::duration EstimateDuration(const Program& program) {
  const Cost cost = EstimateCost(program);
  double seconds = std::max(cost.flops / kFlopsPerSecond, cost.bytes_accessed / kBytesPerSecond);
  // The cost counts one trip of such a loop.
  constexpr double kTypicalTrips = 32;
  bool has_loop = false;
  ForEach<While>(program.steps, [&](const While& /*loop*/) { has_loop = true; });
  if (has_loop) seconds *= kTypicalTrips;
  const std::chrono::duration<double> bounded(seconds < 1e6 ? seconds : 1e6);
  return std::chrono::duration_cast<Pace::Clock::duration>(bounded);
}

}  // namespace

Pace::Pace(const Program& program) : expected_(EstimateDuration(program)) {}

bool Pace::gains_from_queueing() const {
  return is_long() && (expected() >= kMinAlwaysQueued || idle_bursts_ < kMinIdleBursts);
}

// The lesser of the last two, so that a run which lost its core does not make a short program long.
void Pace::RecordRun(Clock::duration took, bool calls_host) {
  Clock::duration before = last_run_.load(std::memory_order_relaxed);
  if (before == Clock::duration::min()) {
    before = calls_host ? expected() : std::max(expected(), took / kFirstRunSlowdown);
  }
  last_run_.store(took, std::memory_order_relaxed);
  expected_.store(std::min(before, took), std::memory_order_relaxed);
}

void Pace::RecordCall() {
  if (!burst.calls.empty() && burst.has_paused()) EndBurst(/*had_other_work=*/true);
}

void Pace::RecordReturn(const std::shared_ptr<Pace>& pace, const Device* device) {
  if (!burst.calls.empty() && device != burst.device) burst.has_several_devices = true;
  burst.calls.push_back(pace);
  burst.device = device;
  burst.last_return = Clock::now();
  // A longer one waits for room in the queue.
  if (burst.calls.size() > kMaxQueuedLongCalls) EndBurst(burst.has_several_devices);
}

void Pace::RecordWait() {
  if (!burst.calls.empty()) EndBurst(burst.has_several_devices || burst.has_paused());
}

void Pace::EndBurst(bool had_other_work) {
  std::vector<std::shared_ptr<Pace>>& calls = burst.calls;
  std::ranges::sort(calls);
  calls.erase(std::ranges::unique(calls).begin(), calls.end());
  for (const std::shared_ptr<Pace>& pace : calls) {
    pace->idle_bursts_ = had_other_work ? 0 : std::min(pace->idle_bursts_ + 1, kMinIdleBursts);
  }
  calls.clear();
  burst.has_several_devices = false;
}

}  // namespace tenon
