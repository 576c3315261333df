#include "thread_pool.h"

#include <doctest/doctest.h>
#include <array>
#include <chrono>
#include <random>
#include <thread>

namespace tenon::cpu {
namespace {

using namespace std::chrono_literals;

template <typename Body>
void Launch(ThreadPool& pool, uint32_t tasks, uint32_t workers, Body body) {
  const Kernel kernel = [](void* const* arguments, int64_t task, int64_t worker,
                           const volatile int32_t* /*stop*/) {
    (*static_cast<Body*>(arguments[0]))(task, worker);
  };
  void* const argument = &body;
  pool.Launch({kernel, &argument, nullptr}, tasks, workers);
}

// The counters are plain, so ThreadSanitizer sees any missing order between threads.
void RandomLaunches(ThreadPool& pool, uint32_t seed, int count) {
  std::mt19937 random(seed);
  for (int round = 0; round < count; ++round) {
    const uint32_t workers = 1 + random() % 8;
    const bool yielding = round % 16 == 0;  // lets other threads in, however few the cores
    std::vector<int> runs(random() % (round % 2 == 0 ? 10 : 100));
    std::vector<std::thread::id> owners(workers);
    Launch(pool, runs.size(), workers, [&](int64_t task, int64_t worker) {
      CHECK(worker >= 0);
      CHECK(worker < workers);
      if (owners[worker] == std::thread::id()) owners[worker] = std::this_thread::get_id();
      CHECK(owners[worker] == std::this_thread::get_id());
      ++runs.at(task);
      if (yielding) std::this_thread::yield();
    });
    for (const int times : runs) CHECK(times == 1);
    if (round % 500 == 0) std::this_thread::sleep_for(2ms);
  }
}

TEST_CASE("each task runs once") {
  ThreadPool pool(6);
  RandomLaunches(pool, 0, 5000);
  std::array<std::jthread, 3> callers;
  uint32_t seed = 0;
  for (std::jthread& caller : callers) {
    caller = std::jthread(RandomLaunches, std::ref(pool), ++seed, 2000);
  }
}

// No task ends until all have started, so this hangs if a wake-up is lost.
TEST_CASE("sleepers wake in kernel mode") {
  constexpr int kThreads = 9;
  ThreadPool pool(kThreads);
  const volatile float tiny = 1e-40F;
  for (int round = 0; round < 40; ++round) {
    std::atomic<int> arrived = 0;
    Launch(pool, kThreads, kThreads, [&](int64_t /*task*/, int64_t worker) {
      CHECK(tiny * 1e10F == 0);
      ++arrived;
      while (arrived < kThreads) std::this_thread::sleep_for(50us);
      if (worker == 1) std::this_thread::sleep_for(2ms);  // the launcher falls asleep too
    });
    CHECK(tiny * 1e10F > 0);
    std::this_thread::sleep_for(round * 50us);
  }
}

TEST_CASE("a stuck worker's share is stolen") {
  ThreadPool pool(2);
  std::atomic<int> finished = 0;
  Launch(pool, 8, 2, [&](int64_t task, int64_t /*worker*/) {
    while (task == 4 && finished < 7) std::this_thread::yield();
    ++finished;
  });
  CHECK(finished == 8);
}

TEST_CASE("a huge grid runs in rounds") {
  constexpr uint64_t kTasks = (1 << 26) + 5;
  ThreadPool pool(2);
  std::array<std::array<uint64_t, 16>, 2> sums{};
  Launch(pool, kTasks, 2, [&](int64_t task, int64_t worker) { sums[worker][0] += task; });
  CHECK(sums[0][0] + sums[1][0] == kTasks * (kTasks - 1) / 2);
}

}  // namespace
}  // namespace tenon::cpu
