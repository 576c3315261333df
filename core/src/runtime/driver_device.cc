#include "runtime/driver_device.h"

#include <dlfcn.h>

#include <array>
#include <utility>

#include "base/array_type.h"
#include "base/error.h"
#include "runtime/idle_memory.h"
#include "runtime/native_code.h"

namespace tenon {
namespace {

// Empty arrays point here, because clients take a null pointer to mean "no buffer".
std::byte* Nowhere() {
  alignas(kAlignment) static std::array<std::byte, kAlignment> nowhere;
  return nowhere.data();
}

void RaiseTo(std::atomic<size_t>& highest, size_t value) {
  size_t seen = highest;
  while (seen < value && !highest.compare_exchange_weak(seen, value)) {
  }
}

// A driver that is still being written would otherwise crash at its first missing function.
void CheckComplete(const TenonDriver& driver, const std::string& path) {
  if (driver.struct_size < offsetof(TenonDriver, module_unload) + sizeof(void*)) {
    Fail(Code::kFailedPrecondition, path, " gives its table a struct_size of ", driver.struct_size,
         ". Set it to sizeof(TenonDriver).");
  }
  std::string missing;
  const auto require = [&](auto function, const char* name) {
    if (function == nullptr) missing += Concat(missing.empty() ? "" : ", ", name);
  };
  require(driver.last_error, "last_error");
  require(driver.device_count, "device_count");
  require(driver.device_open, "device_open");
  require(driver.device_close, "device_close");
  require(driver.device_describe, "device_describe");
  require(driver.allocate, "allocate");
  require(driver.release, "release");
  require(driver.stream_create, "stream_create");
  require(driver.stream_destroy, "stream_destroy");
  require(driver.copy, "copy");
  require(driver.launch, "launch");
  require(driver.event_record, "event_record");
  require(driver.event_query, "event_query");
  require(driver.event_wait, "event_wait");
  require(driver.stream_wait, "stream_wait");
  require(driver.event_destroy, "event_destroy");
  require(driver.module_load, "module_load");
  require(driver.module_kernel, "module_kernel");
  require(driver.module_unload, "module_unload");
  if (!missing.empty()) {
    Fail(Code::kFailedPrecondition, path, " lacks required functions: ", missing, ".");
  }
}

}  // namespace

const TenonDriver& LoadDriver(const std::string& path) {
  if (path.empty()) Fail(Code::kInvalidArgument, "The option driver_library is missing.");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) Fail(Code::kUnavailable, "Cannot load the driver: ", dlerror());
  const auto get = reinterpret_cast<TenonGetDriverFunction>(dlsym(library, "TenonGetDriver"));
  const TenonDriver* driver = get != nullptr ? get() : nullptr;
  if (driver == nullptr) Fail(Code::kUnavailable, path, " is not a Tenon driver.");

  if (driver->abi_version != TENON_DRIVER_ABI_VERSION) {
    Fail(Code::kFailedPrecondition, path, " was built for ABI version ", driver->abi_version,
         " of the driver interface, but jax-tenon " TENON_VERSION " has ABI version ",
         TENON_DRIVER_ABI_VERSION, ". Upgrade ",
         driver->abi_version > TENON_DRIVER_ABI_VERSION ? "jax-tenon." : "the backend.");
  }
  CheckComplete(*driver, path);
  return *driver;
}

int CountDevices(const TenonDriver& driver, int wanted) {
  int32_t count = 0;
  const TenonStatus status = driver.device_count(wanted, &count);
  if (status != TENON_OK) DriverDevice::Throw(driver, status);
  return count;
}

DriverDevice::DriverDevice(const TenonDriver& driver, int ordinal, DiskCache* disk)
    : driver_(driver), handle_(nullptr, driver.device_close), disk_(disk) {
  TenonDevice* opened = nullptr;
  Check(driver.device_open(ordinal, &opened));
  handle_.reset(opened);
  info_.struct_size = sizeof info_;
  Check(driver.device_describe(opened, &info_));
  if (info_.kind == nullptr || info_.target == nullptr) {
    Fail(Code::kInternal, "The driver gave no kind or no target for device ", ordinal, ".");
  }
  memory_ = std::make_unique<MemoryCache>(driver, opened, info_);
  staging_ = std::make_unique<StagingPool>(driver, opened);
}

void DriverDevice::Throw(const TenonDriver& driver, TenonStatus status) {
  const char* message = driver.last_error();
  Fail(static_cast<Code>(status), message != nullptr ? message : "The driver failed.");
}

Storage::Storage(std::shared_ptr<DriverDevice> device, size_t size)
    : device_(std::move(device)), data_(Nowhere()), size_(size) {
  if (size == 0) return;
  void* memory = nullptr;
  device_->Check(device_->memory().Allocate(size, &memory));
  data_ = static_cast<std::byte*>(memory);

  AllocationStats& stats = device_->stats();
  ++stats.allocations;
  const size_t in_use = stats.bytes_in_use += size;
  RaiseTo(stats.peak_bytes_in_use, in_use);
  RaiseTo(stats.recent_peak_bytes, in_use);
  RaiseTo(stats.largest_allocation, size);
  IdleMemory::Shared().Touch();
}

Storage::Storage(std::shared_ptr<DriverDevice> device, size_t size, Deferred /*tag*/)
    : device_(std::move(device)), data_(size == 0 ? Nowhere() : nullptr), size_(size) {}

bool Storage::is_deferred() {
  const std::scoped_lock lock(deferred_mutex_);
  return data_ == nullptr;
}

bool Storage::TakeOver(Storage& donor) {
  const std::scoped_lock lock(deferred_mutex_);
  if (data_ != nullptr) return false;
  std::swap(data_, donor.data_);
  if (donor.version_ == kExposed) MarkExposed();
  return true;
}

uint64_t Storage::Version() {
  static std::atomic<uint64_t> last = 0;
  if (is_borrowed()) return kExposed;
  if (uint64_t unnamed = 0; version_ == 0) version_.compare_exchange_strong(unnamed, ++last);
  return version_;
}

Storage::Storage(const void* data, size_t size, std::function<void()> on_release)
    : data_(size == 0 ? Nowhere() : static_cast<std::byte*>(const_cast<void*>(data))),
      size_(size),
      on_release_(std::move(on_release)) {}

Storage::~Storage() {
  if (on_release_) on_release_();
  if (device_ == nullptr || size_ == 0 || data_ == nullptr) return;
  device_->memory().Release(data_, size_);
  device_->stats().bytes_in_use -= size_;
  IdleMemory::Shared().Touch();
}

Stream::Stream(std::shared_ptr<DriverDevice> device, bool shared)
    : device_(std::move(device)), shared_(shared) {
  device_->Check(device_->driver().stream_create(device_->handle(), &handle_));
}

Stream::~Stream() { device_->driver().stream_destroy(handle_); }

void Stream::Copy(TenonCopyKind kind, void* to, const void* from, size_t size) {
  if (size == 0) return;
  const auto lock = Lock();
  device_->Check(device_->driver().copy(handle_, kind, to, from, size));
}

DriverEvent Stream::Record() {
  const auto lock = Lock();
  TenonEvent* event = nullptr;
  device_->Check(device_->driver().event_record(handle_, &event));
  return {event, device_->driver().event_destroy};
}

void Stream::Synchronize() {
  if (!device_->is_synchronous()) device_->Check(device_->driver().event_wait(Record().get()));
}

void Stream::Drain() noexcept {
  try {
    Synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error is reported.
  }
}

Module::Module(std::shared_ptr<DriverDevice> device, std::span<const std::string_view> objects)
    : device_(std::move(device)), handle_(LoadModule(*device_, objects)) {}

Module::~Module() { device_->driver().module_unload(handle_); }

TenonKernel* Module::Kernel(std::string_view name) const {
  TenonKernel* kernel = nullptr;
  device_->Check(device_->driver().module_kernel(handle_, std::string(name).c_str(), &kernel));
  return kernel;
}

}  // namespace tenon
