#include "runtime/recorder.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

namespace tenon {
namespace {

constexpr size_t kMaxSpansPerRun = size_t{1} << 16U;
constexpr size_t kMaxRecordingBytes = size_t{256} << 20U;

constinit std::atomic<bool> any_recording_open = false;

struct OpenRecordings {
  std::mutex mutex;
  std::vector<Recording*> all;
};

// Never destroyed: runs may end while the process exits.
OpenRecordings& Recordings() {
  static auto* const open = new OpenRecordings;
  return *open;
}

}  // namespace

int64_t WallClock() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void RunRecord::Add(const Span& span) {
  ++totals[span.step].count;
  totals[span.step].nanoseconds += span.end - span.start;
  if (spans.size() < kMaxSpansPerRun) spans.push_back(span);
}

Recording::Recording() {
  const std::scoped_lock lock(Recordings().mutex);
  Recordings().all.push_back(this);
  any_recording_open = true;
}

Recording::~Recording() { Finish(); }

std::vector<std::shared_ptr<const RunRecord>> Recording::Finish() {
  const std::scoped_lock lock(Recordings().mutex);
  std::erase(Recordings().all, this);
  any_recording_open = !Recordings().all.empty();
  return std::exchange(runs_, {});
}

bool Recording::AnyOpen() { return any_recording_open.load(std::memory_order_relaxed); }

void Recording::Submit(RunRecord run) {
  const size_t bytes =
      sizeof run + (run.totals.size() * sizeof(StepTotal)) + (run.spans.capacity() * sizeof(Span));
  const auto shared = std::make_shared<const RunRecord>(std::move(run));
  const std::scoped_lock lock(Recordings().mutex);
  for (Recording* recording : Recordings().all) {
    if (recording->bytes_ + bytes > kMaxRecordingBytes) {
      ++recording->dropped_;
    } else {
      recording->bytes_ += bytes;
      recording->runs_.push_back(shared);
    }
  }
}

}  // namespace tenon
