// The job of a non-blocking call, as RCCL has it before 2.26. It lies in the caller's thread-local
// storage, and ncclCommGetAsyncError does not complete it: the communicator's next other call does.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "../standin.h"

namespace standin::rccl {

// A communicator's pointer to its job.
class GroupJobLink {
 public:
  static void RequireNoneOnThisThread() {
    if (OfThisThread()->is_linked) {
      Misuse("a thread calls RCCL while it holds the stale job of an earlier call");
    }
  }

  void Start() {
    RequireNoneOnThisThread();
    const std::scoped_lock lock(mutex_);
    OfThisThread()->is_linked = true;
    job_ = OfThisThread();
    has_job_ = true;
  }

  void Complete() {
    const std::scoped_lock lock(mutex_);
    if (!has_job_) return;
    has_job_ = false;
    if (const std::shared_ptr<Job> job = job_.lock()) {
      job->is_linked = false;
    } else {
      Report("a communicator's job is in the storage of a thread that has exited");
    }
  }

 private:
  struct Job {
    std::atomic<bool> is_linked = false;
  };

  static const std::shared_ptr<Job>& OfThisThread() {
    thread_local const auto job = std::make_shared<Job>();
    return job;
  }

  // Not the lock of `Call`, which a hung stream holds.
  std::mutex mutex_;
  std::weak_ptr<Job> job_;
  bool has_job_ = false;
};

}  // namespace standin::rccl
