// The thread that makes one communicator's calls.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace tenon::rocm::rccl {

// RCCL keeps a non-blocking call's job in the caller's thread-local storage, and the communicator
// points there until the job is completed or aborted. That thread must neither exit nor call on
// another communicator meanwhile. The core's threads may do both, as after an interrupt.
class CallThread {
 public:
  CallThread() : thread_([this] { Serve(); }) {}
  CallThread(const CallThread&) = delete;
  CallThread& operator=(const CallThread&) = delete;
  ~CallThread() {
    Post({});
    thread_.join();
  }

  // Waits for `call`, and throws what it throws. It takes one caller at a time.
  void Run(const std::function<void()>& call) {
    Task task(call);
    std::future<void> result = task.get_future();
    Post(std::move(task));
    result.get();
  }

 private:
  using Task = std::packaged_task<void()>;

  // An empty task ends the thread.
  void Post(Task task) {
    const std::scoped_lock lock(mutex_);
    task_ = std::move(task);
    has_task_ = true;
    posted_.notify_one();
  }

  Task Take() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return has_task_; });
    has_task_ = false;
    return std::move(task_);
  }

  void Serve() {
    for (Task task = Take(); task.valid(); task = Take()) task();
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  Task task_;
  bool has_task_ = false;
  std::thread thread_;
};

}  // namespace tenon::rocm::rccl
