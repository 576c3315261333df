// Owning wrappers around a driver's objects. A failure in the driver throws its message.
#ifndef TENON_RUNTIME_DRIVER_DEVICE_H_
#define TENON_RUNTIME_DRIVER_DEVICE_H_

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "runtime/communicator.h"
#include "runtime/memory_cache.h"
#include "runtime/staging_pool.h"
#include "tenon/driver.h"

namespace tenon {

class DiskCache;

// The library stays loaded until the process ends, since it may have started threads.
const TenonDriver& LoadDriver(const std::string& path);
int CountDevices(const TenonDriver& driver, int wanted);

struct AllocationStats {
  std::atomic<size_t> bytes_in_use = 0;
  std::atomic<size_t> peak_bytes_in_use = 0;
  std::atomic<size_t> recent_peak_bytes = 0;  // `IdleMemory` resets it
  std::atomic<size_t> largest_allocation = 0;
  std::atomic<size_t> allocations = 0;
};

// An open device. All that is made from it shares it, so it closes last.
class DriverDevice {
 public:
  // `disk` keeps the driver's native code, and may be null.
  DriverDevice(const TenonDriver& driver, int ordinal, DiskCache* disk = nullptr);

  const TenonDriver& driver() const { return driver_; }
  TenonDevice* handle() const { return handle_.get(); }
  const TenonDeviceInfo& info() const { return info_; }
  bool has_host_memory() const { return (info_.flags & TENON_DEVICE_HOST_MEMORY) != 0; }
  bool is_synchronous() const { return (info_.flags & TENON_DEVICE_SYNCHRONOUS) != 0; }
  DiskCache* disk() const { return disk_; }
  AllocationStats& stats() { return stats_; }
  MemoryCache& memory() { return *memory_; }
  StagingPool& staging() { return *staging_; }
  Communicators& communicators() { return communicators_; }

  void Check(TenonStatus status) const {
    if (status != TENON_OK) Throw(driver_, status);
  }
  [[noreturn]] static void Throw(const TenonDriver& driver, TenonStatus status);

 private:
  const TenonDriver& driver_;
  std::unique_ptr<TenonDevice, void (*)(TenonDevice*)> handle_;
  DiskCache* disk_;
  TenonDeviceInfo info_{};
  AllocationStats stats_;
  std::unique_ptr<MemoryCache> memory_;
  std::unique_ptr<StagingPool> staging_;
  Communicators communicators_;
};

// A run of device memory.
class Storage {
 public:
  Storage(std::shared_ptr<DriverDevice> device, size_t size);
  // Has no memory until `TakeOver`, unless it is empty.
  struct Deferred {};
  Storage(std::shared_ptr<DriverDevice> device, size_t size, Deferred /*tag*/);
  // Borrows memory, which Tenon then only reads.
  Storage(const void* data, size_t size, std::function<void()> on_release);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  bool is_borrowed() const { return device_ == nullptr; }

  bool is_deferred();
  // If this is still deferred, it takes the memory of `donor`, which must have the same device and
  // size, and no other user. Returns whether it did.
  bool TakeOver(Storage& donor);

  // Names the contents: no other contents, here or elsewhere, ever get the same number. It is
  // `kExposed` for good if code outside Tenon could have changed them.
  static constexpr uint64_t kExposed = ~uint64_t{0};
  uint64_t Version();
  void MarkExposed() { version_ = kExposed; }
  // By its only user.
  void MarkOverwritten() {
    if (version_ != kExposed) version_ = 0;
  }

  // The calls that read this memory, and are queued or are submitting their work.
  std::atomic<int>& readers() { return readers_; }

 private:
  std::shared_ptr<DriverDevice> device_;
  std::byte* data_ = nullptr;
  size_t size_;
  std::function<void()> on_release_;
  std::atomic<int> readers_ = 0;
  std::atomic<uint64_t> version_ = 0;  // until someone asks
  std::mutex deferred_mutex_;          // a client may ask for the address just as the run starts
};

using DriverEvent = std::unique_ptr<TenonEvent, void (*)(TenonEvent*)>;

class Stream {
 public:
  // Several threads may use a `shared` stream at once.
  Stream(std::shared_ptr<DriverDevice> device, bool shared);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  const std::shared_ptr<DriverDevice>& device() const { return device_; }

  // With ordinary host memory on one side, use `HostCopies`.
  void Copy(TenonCopyKind kind, void* to, const void* from, size_t size);
  void Launch(const TenonLaunch& launch) {
    const auto lock = Lock();
    device_->Check(device_->driver().launch(handle_, &launch));
  }
  // `submit` gives the driver's stream some work, and returns a status.
  template <typename Submit>
  void Use(const Submit& submit) {
    const auto lock = Lock();
    device_->Check(submit(handle_));
  }
  DriverEvent Record();
  // Later work waits for the event, which must live until the stream has got past it.
  void WaitFor(TenonEvent* event) {
    Use([&](TenonStream* stream) { return device_->driver().stream_wait(stream, event); });
  }
  void Synchronize();
  // Waits and ignores failure, so that memory in use can be freed while an error is on its way.
  void Drain() noexcept;

 private:
  std::unique_lock<std::mutex> Lock() {
    return shared_ ? std::unique_lock(mutex_) : std::unique_lock<std::mutex>();
  }

  std::shared_ptr<DriverDevice> device_;
  TenonStream* handle_ = nullptr;
  bool shared_;
  std::mutex mutex_;
};

class Module {
 public:
  Module(std::shared_ptr<DriverDevice> device, std::span<const std::string_view> objects);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  TenonKernel* Kernel(std::string_view name) const;

 private:
  std::shared_ptr<DriverDevice> device_;
  TenonModule* handle_ = nullptr;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_DRIVER_DEVICE_H_
