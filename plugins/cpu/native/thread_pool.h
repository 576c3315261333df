// Fork-join over a kernel's tasks.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "float_mode.h"

namespace tenon::cpu {

using Kernel = void (*)(void* const* arguments, int64_t task, int64_t worker,
                        const volatile int32_t* stop);

struct Job {
  Kernel kernel;
  void* const* arguments;
  const volatile int32_t* stop;

  void Run(int64_t begin, int64_t end, int64_t worker) const {
    for (int64_t task = begin; task < end; ++task) kernel(arguments, task, worker, stop);
  }
};

// The launching thread is worker 0. It deals each worker a contiguous share of the tasks, and then
// waits for tasks, never for threads: whatever a sleeping or descheduled worker has not claimed,
// the others steal.
class ThreadPool {
 public:
  static constexpr uint32_t kMaxThreads = 1024;

  // `threads` counts the caller. The others start when a launch first needs them.
  explicit ThreadPool(uint32_t threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Runs each task once, with a worker number below `max_workers` that no other thread has in this
  // launch. While the pool serves another launch, the caller runs all the tasks itself.
  void Launch(const Job& job, uint32_t tasks, uint32_t max_workers) {
    const KernelFloatMode mode;
    if (tasks <= 1 || max_workers <= 1 || !TryLaunchInParallel(job, tasks, max_workers)) {
      job.Run(0, tasks, 0);
    }
  }

  // For a forked child, which inherits this object but none of its threads.
  void ForgetThreads();

 private:
  // Two lines, because x86 CPUs fetch them in pairs.
  static constexpr size_t kApart = 128;

  // A worker's unclaimed tasks. The word also says who may take them, so one compare-and-swap
  // is a valid claim even from a thread that last looked many launches ago.
  struct Share {
    uint64_t begin : 26;
    uint64_t end : 26;
    uint64_t workers : 12;

    [[nodiscard]] bool empty() const { return begin == end; }
  };
  static constexpr uint32_t kMaxTasksPerRound = (1U << 26) - 1;

  struct alignas(kApart) Worker {
    std::atomic<Share> share{};
    std::atomic<uint32_t> asleep{0};
    uint32_t number = 0;
    ThreadPool* pool = nullptr;
    pthread_t thread{};
  };

  bool TryLaunchInParallel(const Job& job, uint32_t tasks, uint32_t max_workers);
  void StartThreads(uint32_t count);
  void RunRound(uint32_t tasks, uint32_t workers);
  uint32_t RunShare(Worker& owner, const Worker& self);
  void Work(Worker& self, uint32_t workers);
  void Finish(uint32_t tasks);
  void WakeChildren(uint32_t parent, uint32_t workers);
  static void Wake(Worker& worker);
  void Serve(Worker& self);

  std::vector<Worker> workers_;
  std::atomic<bool> closing_{false};

  alignas(kApart) std::atomic<bool> busy_{false};
  uint32_t started_ = 1;

  // A worker reads these only while it holds a claim, which keeps the launch from ending.
  alignas(kApart) Job job_{};
  int64_t first_task_ = 0;

  static constexpr uint32_t kLauncherAsleep = 1U << 31;
  alignas(kApart) std::atomic<uint32_t> unfinished_{0};
};

}  // namespace tenon::cpu
