#include "runtime/host_memory.h"

#include <cstring>
#include <new>

#include "base/array_type.h"

namespace tenon {
namespace {

// Has only the entries that a synchronous device needs to hold and copy memory.
constexpr TenonDriver kHostMemoryDriver = [] {
  TenonDriver driver{};
  driver.last_error = [] { return "Out of host memory."; };
  driver.device_open = [](int32_t, TenonDevice**) { return TENON_OK; };
  driver.device_describe = [](TenonDevice*, TenonDeviceInfo* info) {
    info->kind = info->target = "host memory";
    info->flags = TENON_DEVICE_HOST_MEMORY | TENON_DEVICE_SYNCHRONOUS;
    return TENON_OK;
  };
  driver.allocate = [](TenonDevice*, size_t size, void** memory) {
    *memory = operator new(size, std::align_val_t{kAlignment}, std::nothrow);
    return *memory != nullptr ? TENON_OK : TENON_RESOURCE_EXHAUSTED;
  };
  driver.release = [](TenonDevice*, void* memory, size_t) {
    operator delete(memory, std::align_val_t{kAlignment});
  };
  driver.stream_create = [](TenonDevice*, TenonStream**) { return TENON_OK; };
  driver.stream_destroy = [](TenonStream*) {};
  driver.copy = [](TenonStream*, TenonCopyKind, void* to, const void* from, size_t size) {
    std::memcpy(to, from, size);
    return TENON_OK;
  };
  return driver;
}();

}  // namespace

Device& HostMemory() {
  // Never destroyed: arrays may outlive static objects.
  static auto* const device = new Device(kHostMemoryDriver, 0);
  return *device;
}

}  // namespace tenon
