// Devices, and the results of calls.
#include <cstdlib>
#include <mutex>
#include <utility>

#include "standin.h"

namespace standin {
namespace {

// Where hipDeviceProp_tR0600 has the fields that are filled.
constexpr size_t kPropertiesBytes = 1472, kMemoryAt = 288, kLdsAt = 296, kWaveAt = 308,
                 kThreadsAt = 320, kUnitsAt = 388, kArchitectureAt = 1160;

thread_local int current_device = 0;
thread_local Result last_failure = kSuccess;

int DeviceCount() { return static_cast<int>(Setting("STANDIN_DEVICES", 2)); }

void CheckDevice(int device) {
  if (DeviceCount() == 0) throw Failure{kNoDevice};
  if (device < 0 || device >= DeviceCount()) Misuse("no such device", kInvalidDevice);
}

}  // namespace

Result Call(const std::function<void()>& body) {
  static auto* const mutex = new std::mutex;
  const std::lock_guard lock(*mutex);
  try {
    body();
    return kSuccess;
  } catch (const Failure& failure) {
    if (failure.result == kNotReady) return kNotReady;
    return last_failure = failure.result;
  } catch (const std::bad_alloc&) {
    return last_failure = kOutOfMemory;
  } catch (const std::exception& error) {
    Report(error.what());
    return last_failure = kInvalidValue;
  }
}

isa::Chip TheChip() {
  const char* name = std::getenv("STANDIN_CHIP");
  if (name == nullptr || *name == '\0') return isa::Chip::kGfx950;
  for (const isa::Chip chip : {isa::Chip::kGfx942, isa::Chip::kGfx950}) {
    if (std::strcmp(name, Name(chip)) == 0) return chip;
  }
  Misuse(std::string("STANDIN_CHIP must be gfx942 or gfx950, not ") + name);
}

uint32_t LdsBytes() { return (TheChip() == isa::Chip::kGfx942 ? 64 : 160) * 1024; }
uint64_t MemoryBytes() { return Setting("STANDIN_MEMORY", uint64_t{32} << 30); }
int CurrentDevice() { return current_device; }

STANDIN_EXPORT Result hipInit(unsigned flags) {
  return Call([&] {
    if (flags != 0) Misuse("hipInit takes no flags");
    TheChip();
    CheckDevice(0);
  });
}

STANDIN_EXPORT Result hipGetLastError() { return std::exchange(last_failure, kSuccess); }

STANDIN_EXPORT const char* hipGetErrorName(Result result) {
  switch (result) {
    case kSuccess:
      return "hipSuccess";
    case kInvalidValue:
      return "hipErrorInvalidValue";
    case kOutOfMemory:
      return "hipErrorOutOfMemory";
    case kInvalidConfiguration:
      return "hipErrorInvalidConfiguration";
    case kNoDevice:
      return "hipErrorNoDevice";
    case kInvalidDevice:
      return "hipErrorInvalidDevice";
    case kInvalidImage:
      return "hipErrorInvalidImage";
    case kNoBinaryForGpu:
      return "hipErrorNoBinaryForGpu";
    case kInvalidHandle:
      return "hipErrorInvalidHandle";
    case kNotFound:
      return "hipErrorNotFound";
    case kNotReady:
      return "hipErrorNotReady";
    case kLaunchFailure:
      return "hipErrorLaunchFailure";
  }
  return "hipErrorUnknown";
}

STANDIN_EXPORT Result hipGetDeviceCount(int* count) {
  return Call([&] {
    *count = DeviceCount();
    CheckDevice(0);
  });
}

STANDIN_EXPORT Result hipGetDevice(int* device) {
  return Call([&] {
    CheckDevice(current_device);
    *device = current_device;
  });
}

STANDIN_EXPORT Result hipSetDevice(int device) {
  return Call([&] {
    CheckDevice(device);
    current_device = device;
  });
}

STANDIN_EXPORT Result hipGetDevicePropertiesR0600(char* properties, int device) {
  return Call([&] {
    CheckDevice(device);
    const bool older = TheChip() == isa::Chip::kGfx942;
    std::memset(properties, 0, kPropertiesBytes);
    std::snprintf(properties, 256, "AMD Instinct %s stand-in", older ? "MI300X" : "MI355X");
    std::snprintf(properties + kArchitectureAt, 256, "%s:sramecc+:xnack-", Name(TheChip()));
    isa::Write<uint64_t>(properties + kMemoryAt, MemoryBytes());
    isa::Write<uint64_t>(properties + kLdsAt, LdsBytes());
    isa::Write<int>(properties + kWaveAt, isa::kLanes);
    isa::Write<int>(properties + kThreadsAt, 1024);
    isa::Write<int>(properties + kUnitsAt, older ? 304 : 256);
  });
}

}  // namespace standin
