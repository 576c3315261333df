#include "runtime/device_threads.h"

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/error.h"

namespace tenon {
namespace {

// Lives as long as the process.
class DeviceThread {
 public:
  DeviceThread() {
    std::thread([this] { Serve(); }).detach();
  }

  void Start(const std::function<void(size_t)>& task, size_t number) {
    task_ = &task;
    number_ = number;
    Set(1);
  }
  void Join() const { WaitWhile(1); }

 private:
  void Set(int busy) {
    busy_ = busy;
    busy_.notify_all();
  }

  void WaitWhile(int busy) const {
    if (!HappensSoon([&] { return busy_ != busy; })) busy_.wait(busy);
  }

  [[noreturn]] void Serve() {
    while (true) {
      WaitWhile(0);
      (*task_)(number_);
      Set(0);
    }
  }

  const std::function<void(size_t)>* task_ = nullptr;
  size_t number_ = 0;
  std::atomic<int> busy_ = 0;
};

struct IdleThreads {
  pid_t process = getpid();
  std::mutex mutex;
  std::vector<DeviceThread*> threads;
};

IdleThreads& Idle() {
  static std::atomic<IdleThreads*> shared;
  IdleThreads* idle = shared;
  // A forked child has none of its parent's threads.
  if (idle != nullptr && idle->process == getpid()) return *idle;
  auto fresh = std::make_unique<IdleThreads>();
  return shared.compare_exchange_strong(idle, fresh.get()) ? *fresh.release() : *idle;
}

std::vector<DeviceThread*> Borrow(IdleThreads& idle, size_t count) {
  const std::scoped_lock lock(idle.mutex);
  try {
    while (idle.threads.size() < count) idle.threads.push_back(new DeviceThread);
  } catch (const std::system_error& error) {
    Fail(Code::kResourceExhausted, "Cannot start a thread for each of ", count + 1,
         " devices: ", error.what());
  }
  std::vector borrowed(idle.threads.end() - static_cast<ptrdiff_t>(count), idle.threads.end());
  idle.threads.resize(idle.threads.size() - count);
  return borrowed;
}

}  // namespace

void RunSideBySide(size_t count, const std::function<void(size_t)>& task) {
  IdleThreads& idle = Idle();
  const std::vector<DeviceThread*> threads = Borrow(idle, count - 1);
  for (size_t i = 1; i < count; ++i) threads[i - 1]->Start(task, i);
  task(0);
  for (const DeviceThread* thread : threads) thread->Join();
  const std::scoped_lock lock(idle.mutex);
  idle.threads.insert(idle.threads.end(), threads.begin(), threads.end());
}

}  // namespace tenon
