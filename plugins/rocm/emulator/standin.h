// A stand-in for libamdhip64, whose devices are emulated. Its numbers and layouts are HIP's. They
// are written out here again, so that a mistake in the driver's copy shows.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "isa/basics.h"

#define STANDIN_EXPORT extern "C" [[gnu::visibility("default")]]

namespace standin {

enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidConfiguration = 9,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kNotReady = 600,
  kLaunchFailure = 719,
};

// Thrown to make the current call return `result`.
struct Failure {
  Result result;
};

// Runs a call's body under the one lock that guards everything.
Result Call(const std::function<void()>& body);

uint64_t Setting(const char* name, uint64_t fallback);

// Tells the user and `tools/emulate` of a fault.
void Report(const std::string& what);
[[noreturn]] void Misuse(const std::string& what, Result result = kInvalidValue);
void ReportHostAccess();
// Counts what must be destroyed before the process ends.
void CountLive(const char* kind, int change);

isa::Chip TheChip();
uint32_t LdsBytes();
uint64_t MemoryBytes();
int CurrentDevice();

// From now on every device fails all work.
void LoseDevices();

struct Stream;
int DeviceOf(Stream* stream);
// Nothing runs until something waits for it. `work` may throw an isa::Fault.
void Enqueue(Stream* stream, std::function<void()> work);
// Waits for the stream, and fails if its work did.
void FinishStream(Stream* stream);
void FinishDevice(int device);

// The objects of one kind that the caller holds.
template <class T>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  T* Add(std::shared_ptr<T> object) {
    CountLive(kind_, 1);
    T* handle = object.get();
    live_[handle] = std::move(object);
    return handle;
  }

  const std::shared_ptr<T>& operator[](T* handle) const {
    const auto found = live_.find(handle);
    if (found == live_.end()) Misuse(std::string("no such ") + kind_, kInvalidHandle);
    return found->second;
  }

  void Remove(T* handle) {
    live_.erase((*this)[handle].get());
    CountLive(kind_, -1);
  }

  auto begin() const { return live_.begin(); }
  auto end() const { return live_.end(); }

 private:
  const char* kind_;
  // Never destroyed: other libraries' destructors may still call.
  std::map<T*, std::shared_ptr<T>>& live_ = *new std::map<T*, std::shared_ptr<T>>;
};

}  // namespace standin
