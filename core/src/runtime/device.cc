#include "runtime/device.h"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "runtime/idle_memory.h"

namespace tenon {
namespace {

constexpr size_t kMinIdleArenas = 4;
constexpr size_t kMaxQueuedWork = 64;

}  // namespace

Device::Device(const TenonDriver& driver, int ordinal, DiskCache* disk)
    : ordinal_(ordinal),
      process_(getpid()),
      hardware_(std::make_shared<DriverDevice>(driver, ordinal, disk)),
      max_idle_(std::max<size_t>(kMinIdleArenas, std::thread::hardware_concurrency())) {
  idle_.reserve(max_idle_);
  if (!is_synchronous()) {
    work_stream_ = std::make_shared<Stream>(hardware_, /*shared=*/true);
    if (hardware_->staging().is_pinned()) {
      upload_stream_ = std::make_unique<Stream>(hardware_, /*shared=*/true);
    }
    completions_.emplace(hardware_);
  }
  IdleMemory::Shared().Add(*this);
}

Device::~Device() { IdleMemory::Shared().Remove(*this); }

std::shared_ptr<Storage> Device::Allocate(size_t size) {
  RefuseForkedChild();
  const uint64_t limit = hardware_->info().memory_bytes;
  if (limit != 0 && size > limit) {
    Fail(Code::kResourceExhausted, "Out of memory: cannot allocate ", size,
         " bytes on a device that has ", limit, ".");
  }
  // Some drivers grant more than the device has, and then page or fail later.
  if (limit != 0 && hardware_->stats().bytes_in_use + size > limit) Reclaim();
  try {
    return std::make_shared<Storage>(hardware_, size);
  } catch (const Error& error) {
    if (error.code() != Code::kResourceExhausted) throw;
  }
  Reclaim();
  return std::make_shared<Storage>(hardware_, size);
}

void Device::Reclaim() {
  {
    const std::scoped_lock lock(mutex_);
    idle_.clear();
  }
  pack_caches_.Clear();
  if (completions_) completions_->Flush();
}

void Device::WaitForRoom(const volatile int32_t* stop) {
  if (!completions_) return;
  RefuseForkedChild();
  WaitUnlessStopped(completions_->DownTo(kMaxQueuedWork), stop);
}

bool Device::IsRunning() {
  if (IsLeftToParent()) return false;
  if (completions_ && completions_->HasWork()) return true;
  const std::scoped_lock lock(mutex_);
  return leases_ > 0;
}

void Device::TrimArenas(uint64_t epoch, uint64_t keep_from) {
  if (IsLeftToParent()) return;
  pack_caches_.Trim(epoch, keep_from);
  std::vector<std::shared_ptr<Storage>> stale;  // freed after the lock
  const std::scoped_lock lock(mutex_);
  epoch_ = epoch;
  keep_from_ = keep_from;
  for (Workspace& workspace : idle_) {
    if (workspace.last_needed < keep_from) stale.push_back(std::move(workspace.arena));
  }
}

void Device::TrimCache(uint64_t epoch, uint64_t keep_from) {
  if (IsLeftToParent()) return;
  // Freeing may wait for the device, and hold up the thread that feeds it.
  const auto stale_before = [&] { return completions_ && IsRunning() ? 0 : keep_from; };
  hardware_->memory().Trim(epoch, stale_before());
  hardware_->staging().Trim(epoch, stale_before());
}

// A vendor's library may not be called in a forked child.
bool Device::IsLeftToParent() const {
  return !(has_host_memory() && is_synchronous()) && getpid() != process_;
}

void Device::RefuseForkedChild() const {
  // The threads that finish an asynchronous device's work are not copied by `fork`.
  if (completions_ && getpid() != process_) {
    Fail(Code::kFailedPrecondition, "This device was opened before the process forked. ",
         "Start child processes with multiprocessing's \"spawn\" method.");
  }
}

Device::Workspace Device::TakeWorkspace(size_t arena_bytes) {
  RefuseForkedChild();
  {
    const std::scoped_lock lock(mutex_);
    if (!idle_.empty()) {
      // The smallest that fits, or else the largest, which is about to be replaced.
      const auto best = std::ranges::min_element(idle_, {}, [&](const Workspace& workspace) {
        const size_t capacity = workspace.capacity();
        return capacity >= arena_bytes ? capacity : ~capacity;
      });
      std::iter_swap(best, idle_.end() - 1);
      Workspace workspace = std::move(idle_.back());
      idle_.pop_back();
      ++leases_;
      return workspace;
    }
  }
  auto stream = work_stream_ ? work_stream_ : std::make_shared<Stream>(hardware_, /*shared=*/false);
  const std::scoped_lock lock(mutex_);
  ++leases_;
  return {.stream = std::move(stream)};
}

void Device::ReturnWorkspace(Workspace workspace, size_t arena_bytes) {
  std::shared_ptr<Storage> stale;  // freed after the lock
  const std::scoped_lock lock(mutex_);
  --leases_;
  if (arena_bytes > workspace.capacity() / 4) workspace.last_needed = epoch_;
  // A loop of small programs may hold a large arena at every tick.
  if (workspace.last_needed < keep_from_) stale = std::move(workspace.arena);
  if (idle_.size() < max_idle_) idle_.push_back(std::move(workspace));
}

Device::Lease::Lease(Device& device, size_t arena_bytes)
    : device_(device), workspace_(device.TakeWorkspace(arena_bytes)), arena_bytes_(arena_bytes) {
  IdleMemory::Shared().Touch();
  if (workspace_.capacity() >= arena_bytes) return;
  workspace_.arena.reset();
  try {
    workspace_.arena = device.Allocate(arena_bytes);
  } catch (const std::exception&) {
    device.ReturnWorkspace(std::move(workspace_), 0);
    throw;
  }
}

Device::Lease::~Lease() {
  if (!finished_) stream().Drain();
  device_.ReturnWorkspace(std::move(workspace_), arena_bytes_);
}

EventPtr Device::Lease::Mark() const {
  return device_.completions_ ? device_.completions_->Add(stream().Record(), {}) : nullptr;
}

EventPtr Device::Lease::Finish(InFlight work) {
  EventPtr event;
  if (device_.completions_) {
    work.keep_alive.push_back(workspace_.arena);
    work.copies.splice(work.copies.end(), copies_.HandOver(stream()));
    try {
      DriverEvent marker = stream().Record();
      event = device_.completions_->Add(std::move(marker), std::move(work));
    } catch (const Error&) {
      stream().Drain();  // before `work` lets go of its memory
      throw;
    }
  } else {
    for (const EventPtr& input : work.inputs) Await(input);
  }
  finished_ = true;
  return event;
}

}  // namespace tenon
