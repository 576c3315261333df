#include "fake_driver.h"

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace {

std::atomic<int> live_objects;
std::atomic<int> allocations;
std::atomic<int> launches;
std::atomic<bool> lost;
std::atomic<bool> paused;
std::atomic<bool> kernels_held;
std::atomic<bool> releases_held;
std::atomic<int> held_releases;
std::atomic<uint32_t> next_flags;
std::atomic<size_t> next_memory_bytes = kFakeMemoryBytes;
std::atomic<size_t> max_pinned_bytes = SIZE_MAX;
std::atomic<size_t> pinned_bytes;
thread_local const char* last_error = "";

struct Counted {
  Counted() { ++live_objects; }
  ~Counted() { --live_objects; }
};

void Require(bool holds, const char* problem) {
  if (holds) return;
  std::fprintf(stderr, "fake driver: %s\n", problem);
  std::abort();
}

TenonStatus Refuse(TenonStatus status, const char* message) {
  last_error = message;
  return status;
}

TenonStatus RefuseAsLost() { return Refuse(TENON_UNAVAILABLE, "The fake device was lost."); }

}  // namespace

struct TenonDevice : Counted {
  // Turns an address into one that no process can have, and back.
  template <typename T>
  char* Flip(T* address) const {
    const uintptr_t bit = (flags & TENON_DEVICE_HOST_MEMORY) != 0 ? 0 : uintptr_t{1} << 54U;
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) ^ bit);
  }

  char* Access(const void* pointer, size_t size) {
    char* address = Flip(pointer);
    if ((flags & TENON_DEVICE_HOST_MEMORY) != 0) return address;
    const std::scoped_lock lock(mutex);
    auto block = blocks.upper_bound(address);
    Require(block != blocks.begin(), "work touches memory that this device has not allocated");
    --block;
    Require(address + size <= block->first + block->second, "work touches freed memory");
    return address;
  }

  bool IsPinned(const void* pointer, size_t size) {
    const auto* address = static_cast<const char*>(pointer);
    const std::scoped_lock lock(mutex);
    auto block = pinned.upper_bound(address);
    if (block == pinned.begin()) return false;
    --block;
    return address + size <= block->first + block->second;
  }

  uint32_t flags = next_flags;
  size_t memory_bytes = next_memory_bytes;
  std::mutex mutex;
  std::map<char*, size_t> blocks;
  std::map<const char*, size_t> pinned;
  size_t used = 0;
};

struct TenonStream : Counted {
  explicit TenonStream(TenonDevice* owner) : device(owner), worker([this] { Work(); }) {}
  ~TenonStream() {
    Submit(nullptr);
    worker.join();
  }

  void Submit(std::function<void()> work) {
    Require(!in_use.exchange(true, std::memory_order_relaxed), "two threads share a stream");
    if (work && (device->flags & TENON_DEVICE_SYNCHRONOUS) != 0) {
      work();
    } else {
      const std::scoped_lock lock(mutex);
      queue.push_back(std::move(work));
      changed.notify_one();
    }
    in_use.store(false, std::memory_order_relaxed);
  }

  void Work() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return !queue.empty(); });
      const std::function<void()> work = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      if (!work) return;
      paused.wait(true);
      work();
    }
  }

  TenonDevice* device;
  std::atomic<bool> in_use = false;
  bool failed = false;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  std::thread worker;
};

struct TenonEvent : Counted {
  std::shared_future<bool> failed;
};

struct TenonKernel {
  std::string_view name;
};

struct TenonModule : Counted {
  std::vector<TenonKernel> kernels{{"add"}, {"less"}, {"fail"}};
};

namespace {

TenonStatus Allocate(TenonDevice* device, size_t size, void** memory) {
  ++allocations;
  const std::scoped_lock lock(device->mutex);
  if (device->used + size > device->memory_bytes) {
    return Refuse(TENON_RESOURCE_EXHAUSTED, "The fake device is full.");
  }
  void* block = nullptr;
  Require(posix_memalign(&block, 64, size) == 0, "out of memory");
  std::memset(block, 0xAB, size);
  device->blocks[static_cast<char*>(block)] = size;
  device->used += size;
  ++live_objects;
  *memory = device->Flip(block);
  return TENON_OK;
}

void Release(TenonDevice* device, void* memory, size_t size) {
  ++held_releases;
  releases_held.wait(true);
  --held_releases;
  const std::scoped_lock lock(device->mutex);
  const auto block = device->blocks.extract(device->Flip(memory));
  Require(!block.empty() && block.mapped() == size, "bad release");
  std::free(block.key());
  device->used -= size;
  --live_objects;
}

TenonStatus AllocatePinned(TenonDevice* device, size_t size, void** memory) {
  if (pinned_bytes + size > max_pinned_bytes) {
    return Refuse(TENON_RESOURCE_EXHAUSTED, "No more can be pinned.");
  }
  Require(posix_memalign(memory, 64, size) == 0, "out of memory");
  const std::scoped_lock lock(device->mutex);
  device->pinned[static_cast<char*>(*memory)] = size;
  pinned_bytes += size;
  return TENON_OK;
}

void ReleasePinned(TenonDevice* device, void* memory, size_t size) {
  const std::scoped_lock lock(device->mutex);
  const auto block = device->pinned.extract(static_cast<char*>(memory));
  Require(!block.empty() && block.mapped() == size, "bad release of pinned memory");
  std::free(memory);
  pinned_bytes -= size;
}

TenonStatus Copy(TenonStream* stream, TenonCopyKind kind, void* to, const void* from, size_t size) {
  if (lost) return RefuseAsLost();
  const bool blocks = kind != TENON_COPY_ON_DEVICE &&
                      !stream->device->IsPinned(kind == TENON_COPY_TO_HOST ? to : from, size);
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> end = done->get_future();
  stream->Submit([=, device = stream->device] {
    std::memcpy(kind == TENON_COPY_TO_HOST ? to : device->Access(to, size),
                kind == TENON_COPY_TO_DEVICE ? from : device->Access(from, size), size);
    done->set_value();
  });
  if (blocks) end.wait();
  return TENON_OK;
}

TenonStatus Launch(TenonStream* stream, const TenonLaunch* launch) {
  if (lost) return RefuseAsLost();
  ++launches;
  const std::vector<void*> arguments(launch->arguments, launch->arguments + launch->argument_count);
  stream->Submit([=, kernel = launch->kernel, count = launch->grid[0]] {
    kernels_held.wait(true);
    for (void* argument : arguments) {
      if (argument != nullptr) stream->device->Access(argument, 0);
    }
    const auto integers = [&](size_t i) {
      return reinterpret_cast<int32_t*>(stream->device->Access(arguments[i], 4 * size_t{count}));
    };
    if (kernel->name == "fail") {
      stream->failed = true;
    } else if (kernel->name == "less") {
      *stream->device->Access(arguments[2], 1) = *integers(0) < *integers(1) ? 1 : 0;
    } else {
      const int32_t* a = integers(0);
      const int32_t* b = integers(1);
      int32_t* sum = integers(2);
      for (size_t i = 0; i < count; ++i) sum[i] = static_cast<int32_t>(int64_t{a[i]} + b[i]);
    }
  });
  return TENON_OK;
}

TenonStatus Record(TenonStream* stream, TenonEvent** event) {
  if (lost) return RefuseAsLost();
  const auto promise = std::make_shared<std::promise<bool>>();
  *event = new TenonEvent;
  (*event)->failed = promise->get_future();
  stream->Submit([=] { promise->set_value(std::exchange(stream->failed, false)); });
  return TENON_OK;
}

TenonStatus FindKernel(TenonModule* module, const char* name, TenonKernel** kernel) {
  for (TenonKernel& candidate : module->kernels) {
    *kernel = &candidate;
    if (candidate.name == name) return TENON_OK;
  }
  return Refuse(TENON_INVALID_ARGUMENT, "The fake device has no such kernel.");
}

template <typename T>
TenonStatus Give(T* out, T value) {
  *out = value;
  return TENON_OK;
}

}  // namespace

const TenonDriver* TenonGetDriver() {
  static const TenonDriver driver{
      .struct_size = sizeof(TenonDriver),
      .abi_version = TENON_DRIVER_ABI_VERSION,
      .last_error = [] { return last_error; },
      .device_count = [](int32_t wanted,
                         int32_t* count) { return Give(count, wanted > 0 ? wanted : 1); },
      .device_open = [](int32_t, TenonDevice** device) { return Give(device, new TenonDevice); },
      .device_close = [](TenonDevice* device) { delete device; },
      .device_describe =
          [](TenonDevice* device, TenonDeviceInfo* info) {
            return Give(info,
                        {sizeof *info, "fake", "chip=fake", device->memory_bytes, device->flags});
          },
      .allocate = Allocate,
      .release = Release,
      .stream_create = [](TenonDevice* device,
                          TenonStream** stream) { return Give(stream, new TenonStream(device)); },
      .stream_destroy = [](TenonStream* stream) { delete stream; },
      .copy = Copy,
      .launch = Launch,
      .event_record = Record,
      .event_query =
          [](TenonEvent* event, int32_t* complete) {
            const auto status = event->failed.wait_for(std::chrono::seconds(0));
            return Give<int32_t>(complete, status == std::future_status::ready ? 1 : 0);
          },
      .event_wait =
          [](TenonEvent* event) {
            const bool failed = event->failed.get();
            if (lost) return RefuseAsLost();
            return failed ? Refuse(TENON_INTERNAL, "A fake kernel failed.") : TENON_OK;
          },
      .stream_wait =
          [](TenonStream* stream, TenonEvent* event) {
            stream->Submit([failed = event->failed] { failed.wait(); });
            return TENON_OK;
          },
      .event_destroy = [](TenonEvent* event) { delete event; },
      .module_load = [](TenonDevice*, const TenonBytes*, size_t,
                        TenonModule** module) { return Give(module, new TenonModule); },
      .module_kernel = FindKernel,
      .module_unload = [](TenonModule* module) { delete module; },
      .allocate_pinned = AllocatePinned,
      .release_pinned = ReleasePinned,
  };
  return &driver;
}

void FakePause(bool pause) {
  paused = pause;
  paused.notify_all();
}

void FakeHoldKernels(bool held) {
  kernels_held = held;
  kernels_held.notify_all();
}

void FakeHoldReleases(bool held) {
  releases_held = held;
  releases_held.notify_all();
}

void FakeSetLimits(size_t memory_bytes, size_t pinned) {
  next_memory_bytes = memory_bytes;
  max_pinned_bytes = pinned;
}

int FakeHeldReleases() { return held_releases; }
size_t FakePinnedBytes() { return pinned_bytes; }
int FakeLiveObjects() { return live_objects; }
int FakeAllocations() { return allocations; }
int FakeLaunches() { return launches; }
void FakeLose(bool lose) { lost = lose; }
void FakeSetFlags(uint32_t flags) { next_flags = flags; }
