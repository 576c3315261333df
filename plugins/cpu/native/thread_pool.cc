#include "thread_pool.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>

namespace tenon::cpu {
namespace {

using std::chrono::microseconds;

// Long enough to bridge the gap between two calls from Python.
constexpr microseconds kWorkerSpin{200};
// Waking takes tens of microseconds, which only a long wait can afford.
constexpr microseconds kLauncherSpin{500};
constexpr microseconds kYieldInterval{20};
constexpr size_t kStackBytes = 1 << 20;

void FutexWait(std::atomic<uint32_t>& word, uint32_t expected) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, expected, nullptr, nullptr, 0);
}

void FutexWake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

void Pause() {
#ifdef __x86_64__
  _mm_pause();
#else
  asm volatile("isb");
#endif
}

// False if `limit` passes first.
template <typename Predicate>
bool SpinUntil(Predicate ready, microseconds limit) {
  const auto burst = [&] {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
      Pause();
    }
    return false;
  };
  if (burst()) return true;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (std::chrono::steady_clock::now() < deadline) {
    if (burst()) return true;
  }
  return false;
}

}  // namespace

ThreadPool::ThreadPool(uint32_t threads) : workers_(threads) {
  static_assert(std::atomic<Share>::is_always_lock_free);
  for (uint32_t number = 0; number < threads; ++number) {
    workers_[number].number = number;
    workers_[number].pool = this;
  }
}

ThreadPool::~ThreadPool() {
  closing_.store(true);
  for (uint32_t number = 1; number < started_; ++number) {
    Wake(workers_[number]);
    pthread_join(workers_[number].thread, nullptr);
  }
}

void ThreadPool::ForgetThreads() {
  for (Worker& worker : workers_) {
    worker.share.store({});
    worker.asleep.store(0);
  }
  started_ = 1;
  busy_.store(false);
}

bool ThreadPool::TryLaunchInParallel(const Job& job, uint32_t tasks, uint32_t max_workers) {
  const uint32_t wanted = std::min({tasks, max_workers, static_cast<uint32_t>(workers_.size())});
  if (wanted == 1 || busy_.exchange(true, std::memory_order_acquire)) return false;
  if (started_ < wanted) StartThreads(wanted);
  job_ = job;
  for (int64_t first = 0; first < tasks; first += kMaxTasksPerRound) {
    first_task_ = first;
    RunRound(std::min<int64_t>(tasks - first, kMaxTasksPerRound), std::min(wanted, started_));
  }
  busy_.store(false, std::memory_order_release);
  return true;
}

// If the system refuses a thread, launches make do with those that there are.
void ThreadPool::StartThreads(uint32_t count) {
  // Signals such as an interrupt belong to the application's threads; faults stay where they occur.
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int kept : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF}) sigdelset(&blocked, kept);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  size_t stack_bytes = 0;
  pthread_attr_getstacksize(&attributes, &stack_bytes);
  pthread_attr_setstacksize(&attributes, std::max(stack_bytes, kStackBytes));
  const auto serve = [](void* argument) -> void* {
    auto* worker = static_cast<Worker*>(argument);
    worker->pool->Serve(*worker);
    return nullptr;
  };
  for (; started_ < count; ++started_) {
    Worker& worker = workers_[started_];
    if (pthread_create(&worker.thread, &attributes, serve, &worker) != 0) break;
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

void ThreadPool::RunRound(uint32_t tasks, uint32_t workers) {
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto boundary = [&](uint64_t number) { return (tasks * number + workers - 1) / workers; };
  // Last first, so that a worker's children have their shares by the time it wakes them.
  for (uint32_t number = workers; number-- > 1;) {
    workers_[number].share.store({boundary(number), boundary(number + 1), workers},
                                 std::memory_order_release);
  }
  // This store is also the fence between dealing the shares and looking for sleepers.
  workers_[0].share.store({0, boundary(1), workers});
  Work(workers_[0], workers);

  const auto done = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  if (SpinUntil(done, kLauncherSpin)) return;
  uint32_t state = unfinished_.fetch_or(kLauncherAsleep) | kLauncherAsleep;
  while (state != kLauncherAsleep) {
    FutexWait(unfinished_, state);
    state = unfinished_.load();
  }
}

// Returns how many tasks it ran. An owner takes from the front, and a thief from the back.
uint32_t ThreadPool::RunShare(Worker& owner, const Worker& self) {
  const bool stealing = &owner != &self;
  uint32_t count = 0;
  Share seen = owner.share.load(std::memory_order_relaxed);
  while (!seen.empty() && self.number < seen.workers) {
    // A worker that is late for the end of one launch may already have a share of the next.
    if (stealing && !self.share.load(std::memory_order_relaxed).empty()) break;
    const uint32_t batch = std::max<uint32_t>(1, (seen.end - seen.begin) / 8);
    Share rest = seen;
    if (stealing) {
      rest.end -= batch;
    } else {
      rest.begin += batch;
    }
    if (!owner.share.compare_exchange_weak(seen, rest, std::memory_order_acquire,
                                           std::memory_order_relaxed)) {
      continue;
    }
    const int64_t begin = first_task_ + static_cast<int64_t>(stealing ? rest.end : seen.begin);
    job_.Run(begin, begin + batch, self.number);
    count += batch;
    seen = rest;
  }
  return count;
}

void ThreadPool::Work(Worker& self, uint32_t workers) {
  WakeChildren(self.number, workers);
  for (uint32_t step = 0; step < workers; ++step) {
    Finish(RunShare(workers_[(self.number + step) % workers], self));
  }
}

void ThreadPool::Finish(uint32_t tasks) {
  if (tasks == 0) return;
  if (unfinished_.fetch_sub(tasks, std::memory_order_release) == (tasks | kLauncherAsleep)) {
    FutexWake(unfinished_);
  }
}

// Sleepers are woken as a tree, so that the launcher pays for few system calls.
void ThreadPool::WakeChildren(uint32_t parent, uint32_t workers) {
  constexpr uint32_t kFanOut = 3;
  const uint32_t first = parent * kFanOut + 1;
  for (uint32_t child = first; child < std::min(first + kFanOut, workers); ++child) {
    Wake(workers_[child]);
  }
}

void ThreadPool::Wake(Worker& worker) {
  if (worker.asleep.load() != 0 && worker.asleep.exchange(0) != 0) FutexWake(worker.asleep);
}

void ThreadPool::Serve(Worker& self) {
  pthread_setname_np(pthread_self(), "tenon-cpu");
  const KernelFloatMode mode;
  const auto needed = [&] { return !self.share.load().empty() || closing_.load(); };
  while (!closing_.load()) {
    Work(self, self.share.load().workers);
    bool found = SpinUntil(needed, kYieldInterval);
    for (auto spun = kYieldInterval; !found && spun < kWorkerSpin; spun += kYieldInterval) {
      sched_yield();  // the launcher may be waiting for this very core
      found = SpinUntil(needed, kYieldInterval);
    }
    if (found) continue;
    self.asleep.store(1);
    if (!needed()) FutexWait(self.asleep, 1);
    self.asleep.store(0);
  }
}

}  // namespace tenon::cpu
