// Times the steps of runs, for the profiler and for `tenon explain`.
#ifndef TENON_RUNTIME_RECORDER_H_
#define TENON_RUNTIME_RECORDER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/executable.h"

namespace tenon {

// Nanoseconds since the Unix epoch, which is what profilers align traces by.
int64_t WallClock();

struct Span {
  uint32_t step = 0;  // a `Step::number`
  int64_t start = 0;
  int64_t end = 0;
};

struct StepTotal {
  uint64_t count = 0;
  int64_t nanoseconds = 0;
};

struct RunRecord {
  std::shared_ptr<const Executable> executable;
  int device = 0;
  int64_t thread = 0;
  int64_t start = 0;
  int64_t end = 0;
  std::vector<StepTotal> totals;  // by `Step::number`; always complete
  std::vector<Span> spans;        // the first few, since a loop may run for hours

  void Add(const Span& span);
};

// Collects the runs of every thread and client that end while it is open. Several may be open.
class Recording {
 public:
  Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording();

  // Closes the recording and gives up its runs, in the order that they ended.
  std::vector<std::shared_ptr<const RunRecord>> Finish();
  // The runs that were left out to bound memory. Read it after `Finish`.
  size_t dropped() const { return dropped_; }

  static bool AnyOpen();
  static void Submit(RunRecord run);

 private:
  std::vector<std::shared_ptr<const RunRecord>> runs_;
  size_t bytes_ = 0;
  size_t dropped_ = 0;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_RECORDER_H_
