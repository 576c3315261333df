#ifndef TENON_RUNTIME_DEVICE_H_
#define TENON_RUNTIME_DEVICE_H_

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/completion_queue.h"
#include "runtime/driver_device.h"
#include "runtime/event.h"
#include "runtime/host_copies.h"
#include "runtime/pack_caches.h"

namespace tenon {

// A device as the runtime uses it: memory, and a pool of streams and arenas. Thread-safe.
//
// A synchronous device gives each lease a stream of its own, so threads run side by side. An
// asynchronous device has one stream. Its order alone makes it safe to read a result, to overwrite
// a donated buffer, and to reuse an arena as soon as the work before has been submitted. Only
// copies into new memory, which no work can be using, may have another.
class Device {
  struct Workspace {
    std::shared_ptr<Stream> stream;
    std::shared_ptr<Storage> arena;
    uint64_t last_needed = 0;  // the epoch in which a program last needed much of the arena

    size_t capacity() const { return arena != nullptr ? arena->size() : 0; }
  };

 public:
  // The right to submit work, with an arena that no one else has. Taking one never waits for
  // another, so a callback can run a program while its caller holds a lease.
  class Lease {
   public:
    explicit Lease(Device& device, size_t arena_bytes = 0);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    // Waits for the stream unless `Finish` was reached. Declare what the work uses before the
    // lease.
    ~Lease();

    Stream& stream() const { return *workspace_.stream; }
    // For filling new memory without queueing behind kernels. It may be `stream` itself.
    Stream& upload_stream() const {
      return device_.upload_stream_ ? *device_.upload_stream_ : stream();
    }
    // Copies on `stream` that nobody waits for. They finish with the lease's work.
    HostCopies& copies() const { return copies_; }
    std::byte* arena() const { return workspace_.arena ? workspace_.arena->data() : nullptr; }

    // The event of all that has been submitted so far, on an asynchronous device.
    EventPtr Mark() const;
    // Returns the event of all that was submitted.
    EventPtr Finish(InFlight work);

   private:
    Device& device_;
    Workspace workspace_;
    mutable HostCopies copies_{stream()};
    size_t arena_bytes_;
    bool finished_ = false;
  };

  Device(const TenonDriver& driver, int ordinal, DiskCache* disk = nullptr);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  int ordinal() const { return ordinal_; }
  const std::shared_ptr<DriverDevice>& hardware() const { return hardware_; }
  bool has_host_memory() const { return hardware_->has_host_memory(); }
  bool is_synchronous() const { return hardware_->is_synchronous(); }
  PackCaches& pack_caches() { return pack_caches_; }
  size_t max_idle_arenas() const { return max_idle_; }

  // Short of memory, it frees what is idle, waits for work in flight, and tries once more.
  std::shared_ptr<Storage> Allocate(size_t size);
  // For the result of queued work. It has no memory until `Materialize`, which any thread may call.
  std::shared_ptr<Storage> Defer(size_t size) const {
    return std::make_shared<Storage>(hardware_, size, Storage::Deferred{});
  }
  void Materialize(Storage& storage) {
    if (storage.is_deferred()) storage.TakeOver(*Allocate(storage.size()));
  }
  // Keeps a caller from running far ahead of the device, since queued work holds its memory.
  void WaitForRoom(const volatile int32_t* stop);

  // For `IdleMemory`. The last two free what has not been needed since the epoch `keep_from`.
  bool IsRunning();
  void TrimArenas(uint64_t epoch, uint64_t keep_from);
  void TrimCache(uint64_t epoch, uint64_t keep_from);

 private:
  bool IsLeftToParent() const;
  void RefuseForkedChild() const;
  void Reclaim();
  Workspace TakeWorkspace(size_t arena_bytes);
  void ReturnWorkspace(Workspace workspace, size_t arena_bytes);

  int ordinal_;
  pid_t process_;
  std::shared_ptr<DriverDevice> hardware_;
  PackCaches pack_caches_{hardware_};
  std::shared_ptr<Stream> work_stream_;
  std::unique_ptr<Stream> upload_stream_;
  size_t max_idle_;
  std::mutex mutex_;
  std::vector<Workspace> idle_;
  size_t leases_ = 0;
  uint64_t epoch_ = 0;
  uint64_t keep_from_ = 0;
  std::optional<CompletionQueue> completions_;  // last, so that it drains first
};

}  // namespace tenon

#endif  // TENON_RUNTIME_DEVICE_H_
