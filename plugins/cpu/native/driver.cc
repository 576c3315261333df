// The driver table. Work is done when it is submitted, so streams and events hold no state.
#include "tenon/driver.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "align.h"
#include "allocator.h"
#include "code_memory.h"
#include "machine.h"
#include "module.h"
#include "runtime_symbols.h"
#include "tenon/guard.h"
#include "thread_pool.h"

// Every device is this one object: they share the machine's threads and memory.
struct TenonDevice {
  tenon::cpu::Machine machine = tenon::cpu::DetectMachine();
  tenon::cpu::ThreadPool pool{machine.threads};
  tenon::cpu::Allocator allocator{machine.memory_bytes};
  tenon::cpu::SymbolTable runtime = tenon::cpu::RuntimeSymbols(machine.instruction_set);
  tenon::cpu::CodeMemory code_memory;
};

struct TenonModule : tenon::cpu::Module {
  using Module::Module;
};

namespace tenon::cpu {
namespace {

using driver::Guard;

constexpr int32_t kMaxDevices = 4096;

TenonDevice& Host();

// No lock may be held by a thread that the child will not have.
void BeforeFork() {
  Host().allocator.mutex().lock();
  Host().code_memory.mutex().lock();
}

void AfterFork() {
  Host().code_memory.mutex().unlock();
  Host().allocator.mutex().unlock();
}

void AfterForkInChild() {
  AfterFork();
  Host().pool.ForgetThreads();
  // Reusing these would copy their pages, and keeping them would pin what the parent gives back.
  Host().allocator.Trim(0, UINT64_MAX);
}

// Never destroyed: other threads may still launch kernels or release arrays during exit.
TenonDevice& Host() {
  static TenonDevice* const host = [] {
    auto* device = new TenonDevice;
    pthread_atfork(BeforeFork, AfterFork, AfterForkInChild);
    return device;
  }();
  return *host;
}

TenonDevice& DeviceOf(TenonStream* stream) { return *reinterpret_cast<TenonDevice*>(stream); }

TenonStatus DeviceCount(int32_t wanted, int32_t* count) {
  return Guard([&] {
    if (wanted < 0 || wanted > kMaxDevices) {
      driver::Reject("Cannot make " + std::to_string(wanted) +
                     " CPU devices: the count must be from 1 to " + std::to_string(kMaxDevices));
    }
    *count = std::max(wanted, 1);
  });
}

TenonStatus DeviceOpen(int32_t ordinal, TenonDevice** device) {
  return Guard([&] {
    if (ordinal < 0 || ordinal >= kMaxDevices) {
      driver::Reject("There is no CPU device " + std::to_string(ordinal));
    }
    *device = &Host();
  });
}

TenonStatus DeviceDescribe(TenonDevice* device, TenonDeviceInfo* info) {
  return driver::Describe({.kind = "cpu",
                           .target = device->machine.target.c_str(),
                           .memory_bytes = device->machine.memory_bytes,
                           .flags = TENON_DEVICE_HOST_MEMORY | TENON_DEVICE_SYNCHRONOUS},
                          info);
}

// One core cannot fill the memory bus, so large copies are shared out.
TenonStatus Copy(TenonStream* stream, TenonCopyKind /*kind*/, void* to, const void* from,
                 size_t size) {
  static constexpr size_t kPiece = 256 << 10;
  const bool overlap = Address(to) < Address(from) + size && Address(from) < Address(to) + size;
  if (size < 4 * kPiece || overlap) {
    if (size > 0) std::memmove(to, from, size);
    return TENON_OK;
  }
  struct Request {
    char* to;
    const char* from;
    size_t size;
  } request{static_cast<char*>(to), static_cast<const char*>(from), size};
  const Kernel copy_piece = [](void* const* arguments, int64_t task, int64_t /*worker*/,
                               const volatile int32_t* /*stop*/) {
    const auto& whole = *static_cast<const Request*>(arguments[0]);
    const size_t offset = task * kPiece;
    std::memcpy(whole.to + offset, whole.from + offset, std::min(kPiece, whole.size - offset));
  };
  void* const argument = &request;
  DeviceOf(stream).pool.Launch({copy_piece, &argument, nullptr}, RoundUp(size, kPiece) / kPiece,
                               ThreadPool::kMaxThreads);
  return TENON_OK;
}

TenonStatus Launch(TenonStream* stream, const TenonLaunch* launch) {
  static constexpr int32_t kNeverStop = 0;
  if (launch->kernel == nullptr || launch->grid[1] > 1 || launch->grid[2] > 1) {
    return Guard([] { driver::Reject("A CPU launch needs a kernel and a one-dimensional grid"); });
  }
  const Job job{reinterpret_cast<Kernel>(launch->kernel), launch->arguments,
                launch->stop != nullptr ? launch->stop : &kNeverStop};
  DeviceOf(stream).pool.Launch(job, launch->grid[0], launch->block[0]);
  return TENON_OK;
}

TenonStatus Allocate(TenonDevice* device, size_t size, void** memory) {
  return Guard([&] { *memory = device->allocator.Allocate(size); });
}

void Release(TenonDevice* device, void* memory, size_t /*size*/) {
  device->allocator.Release(memory);
}

void Trim(TenonDevice* device, uint64_t epoch, uint64_t keep_from) {
  device->allocator.Trim(epoch, keep_from);
}

TenonStatus StreamCreate(TenonDevice* device, TenonStream** stream) {
  *stream = reinterpret_cast<TenonStream*>(device);
  return TENON_OK;
}

TenonStatus EventRecord(TenonStream* stream, TenonEvent** event) {
  *event = reinterpret_cast<TenonEvent*>(stream);
  return TENON_OK;
}

TenonStatus EventQuery(TenonEvent* /*event*/, int32_t* complete) {
  *complete = 1;
  return TENON_OK;
}

TenonStatus ModuleLoad(TenonDevice* device, const TenonBytes* objects, size_t object_count,
                       TenonModule** module) {
  return Guard([&] {
    *module = new TenonModule({objects, object_count}, device->runtime, device->code_memory);
  });
}

TenonStatus ModuleKernel(TenonModule* module, const char* name, TenonKernel** kernel) {
  return Guard([&] { *kernel = reinterpret_cast<TenonKernel*>(module->Find(name)); });
}

constexpr TenonDriver kDriver{
    .struct_size = sizeof(TenonDriver),
    .abi_version = TENON_DRIVER_ABI_VERSION,
    .last_error = driver::LastError,
    .device_count = DeviceCount,
    .device_open = DeviceOpen,
    .device_close = [](TenonDevice*) {},
    .device_describe = DeviceDescribe,
    .allocate = Allocate,
    .release = Release,
    .stream_create = StreamCreate,
    .stream_destroy = [](TenonStream*) {},
    .copy = Copy,
    .launch = Launch,
    .event_record = EventRecord,
    .event_query = EventQuery,
    .event_wait = [](TenonEvent*) { return TENON_OK; },
    .stream_wait = [](TenonStream*, TenonEvent*) { return TENON_OK; },
    .event_destroy = [](TenonEvent*) {},
    .module_load = ModuleLoad,
    .module_kernel = ModuleKernel,
    .module_unload = [](TenonModule* module) { delete module; },
    .kernel_spill_bytes = nullptr,
    .device_compiler = nullptr,
    .module_export = nullptr,
    .collective_library = nullptr,
    .group_id = nullptr,
    .communicator_join = nullptr,
    .communicator_submit = nullptr,
    .communicator_query = nullptr,
    .communicator_abort = nullptr,
    .communicator_destroy = nullptr,
    .trim = Trim,
};

}  // namespace
}  // namespace tenon::cpu

extern "C" [[gnu::visibility("default")]] const TenonDriver* TenonGetDriver() {
  return &tenon::cpu::kDriver;
}
