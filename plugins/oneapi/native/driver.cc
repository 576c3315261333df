// The driver table.
#include "tenon/driver.h"

#include <memory>
#include <string>

#include "device.h"
#include "module.h"
#include "spirv_object.h"
#include "stream.h"
#include "tenon/guard.h"

struct TenonDevice : tenon::oneapi::Device {
  using Device::Device;
  std::string compiler = gpu().compiler + ' ' + tenon::oneapi::kBuildFlags;
};

struct TenonStream : tenon::oneapi::Stream {
  using Stream::Stream;
};

struct TenonEvent {
  std::shared_ptr<tenon::oneapi::Event> event;
  const tenon::oneapi::Device* device;
};

struct TenonModule : tenon::oneapi::Module {
  using Module::Module;
};

namespace tenon::oneapi {
namespace {

using driver::Guard;

TenonStatus DeviceCount(int32_t /*wanted*/, int32_t* count) {
  return Guard([&] { *count = static_cast<int32_t>(Gpus().size()); });
}

TenonStatus DeviceOpen(int32_t ordinal, TenonDevice** device) {
  return Guard([&] {
    if (ordinal < 0 || static_cast<size_t>(ordinal) >= Gpus().size()) {
      driver::Reject("There is no Intel GPU " + std::to_string(ordinal) + ".");
    }
    *device = new TenonDevice(Gpus()[ordinal]);
  });
}

TenonStatus DeviceDescribe(TenonDevice* device, TenonDeviceInfo* info) {
  const Gpu& gpu = device->gpu();
  return driver::Describe(
      {.kind = gpu.name.c_str(), .target = gpu.target.c_str(), .memory_bytes = gpu.memory_bytes},
      info);
}

TenonStatus Allocate(TenonDevice* device, size_t size, void** memory) {
  return Guard([&] { *memory = device->allocator().Allocate(size); });
}

void Release(TenonDevice* device, void* memory, size_t size) {
  Guard([&] { device->allocator().Release(memory, size); });
}

TenonStatus AllocatePinned(TenonDevice* device, size_t size, void** memory) {
  return Guard([&] { *memory = device->allocator().AllocatePinned(size); });
}

void ReleasePinned(TenonDevice* device, void* memory, size_t /*size*/) {
  Guard([&] { device->allocator().ReleasePinned(memory); });
}

TenonStatus StreamCreate(TenonDevice* device, TenonStream** stream) {
  return Guard([&] { *stream = new TenonStream(*device); });
}

TenonStatus Copy(TenonStream* stream, TenonCopyKind /*kind*/, void* to, const void* from,
                 size_t size) {
  return Guard([&] { stream->Copy(to, from, size); });
}

TenonStatus Launch(TenonStream* stream, const TenonLaunch* launch) {
  return Guard([&] {
    if (launch->kernel == nullptr) driver::Reject("A launch needs a kernel.");
    reinterpret_cast<Kernel*>(launch->kernel)->Launch(*stream, *launch);
  });
}

TenonStatus EventRecord(TenonStream* stream, TenonEvent** event) {
  return Guard([&] { *event = new TenonEvent{stream->Record(), &stream->device()}; });
}

TenonStatus EventQuery(TenonEvent* event, int32_t* complete) {
  return Guard([&] { *complete = event->event->IsComplete() ? 1 : 0; });
}

TenonStatus EventWait(TenonEvent* event) {
  return Guard([&] { event->event->Wait(); });
}

TenonStatus StreamWait(TenonStream* stream, TenonEvent* event) {
  // A stream cannot see the events of another device's context.
  if (event->device != &stream->device()) return EventWait(event);
  return Guard([&] { stream->WaitFor(event->event); });
}

TenonStatus ModuleLoad(TenonDevice* device, const TenonBytes* objects, size_t object_count,
                       TenonModule** module) {
  return Guard([&] { *module = new TenonModule(*device, {objects, object_count}); });
}

TenonStatus ModuleKernel(TenonModule* module, const char* name, TenonKernel** kernel) {
  return Guard([&] { *kernel = reinterpret_cast<TenonKernel*>(&module->Find(name)); });
}

TenonStatus KernelSpillBytes(TenonKernel* kernel, uint64_t* bytes) {
  *bytes = reinterpret_cast<Kernel*>(kernel)->spill_bytes();
  return TENON_OK;
}

TenonStatus ModuleExport(TenonModule* module, size_t index, TenonBytes* native) {
  thread_local std::string exported;
  return Guard([&] {
    exported = module->object(index).Export();
    *native = {exported.data(), exported.size()};
  });
}

constexpr TenonDriver kDriver{
    .struct_size = sizeof(TenonDriver),
    .abi_version = TENON_DRIVER_ABI_VERSION,
    .last_error = driver::LastError,
    .device_count = DeviceCount,
    .device_open = DeviceOpen,
    .device_close = [](TenonDevice* device) { delete device; },
    .device_describe = DeviceDescribe,
    .allocate = Allocate,
    .release = Release,
    .stream_create = StreamCreate,
    .stream_destroy = [](TenonStream* stream) { delete stream; },
    .copy = Copy,
    .launch = Launch,
    .event_record = EventRecord,
    .event_query = EventQuery,
    .event_wait = EventWait,
    .stream_wait = StreamWait,
    .event_destroy = [](TenonEvent* event) { delete event; },
    .module_load = ModuleLoad,
    .module_kernel = ModuleKernel,
    .module_unload = [](TenonModule* module) { delete module; },
    .kernel_spill_bytes = KernelSpillBytes,
    .device_compiler = [](TenonDevice* device) { return device->compiler.c_str(); },
    .module_export = ModuleExport,
    .allocate_pinned = AllocatePinned,
    .release_pinned = ReleasePinned,
};

}  // namespace
}  // namespace tenon::oneapi

extern "C" [[gnu::visibility("default")]] const TenonDriver* TenonGetDriver() {
  return &tenon::oneapi::kDriver;
}
