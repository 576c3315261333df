// The driver table.
#include "tenon/driver.h"

#include <algorithm>
#include <string>

#include "communicator.h"
#include "gpus.h"
#include "hip.h"
#include "module.h"
#include "tenon/guard.h"

struct TenonDevice {
  const tenon::rocm::Gpu& gpu;
};

struct TenonStream {
  int ordinal;
  tenon::rocm::hip::Owned<tenon::rocm::hip::Stream> handle;
};

struct TenonEvent {
  tenon::rocm::hip::Owned<tenon::rocm::hip::Event> handle;
};

struct TenonModule : tenon::rocm::Module {
  using Module::Module;
};

struct TenonCommunicator : tenon::rocm::Communicator {
  using Communicator::Communicator;
};

namespace tenon::rocm {
namespace {

using driver::Guard;
using hip::Api;

template <typename Body>
TenonStatus GuardOn(int ordinal, Body body) noexcept {
  return Guard([&] {
    const hip::OnDevice current(ordinal);
    body();
  });
}

TenonStatus DeviceCount(int32_t /*wanted*/, int32_t* count) {
  return Guard([&] { *count = static_cast<int32_t>(Gpus().size()); });
}

TenonStatus DeviceOpen(int32_t ordinal, TenonDevice** device) {
  return Guard([&] {
    if (ordinal < 0 || static_cast<size_t>(ordinal) >= Gpus().size()) {
      driver::Reject("There is no AMD GPU " + std::to_string(ordinal) + ".");
    }
    *device = new TenonDevice{Gpus()[ordinal]};
  });
}

TenonStatus DeviceDescribe(TenonDevice* device, TenonDeviceInfo* info) {
  const Gpu& gpu = device->gpu;
  return driver::Describe(
      {.kind = gpu.name.c_str(), .target = gpu.target.c_str(), .memory_bytes = gpu.memory_bytes},
      info);
}

[[noreturn]] void ReportFull(size_t size) {
  hip::ForgetFailure();
  size_t free = 0;
  size_t total = 0;
  Api().MemGetInfo(&free, &total);
  throw driver::Error(TENON_RESOURCE_EXHAUSTED, "Out of memory on the GPU: cannot allocate " +
                                                    std::to_string(size) + " bytes. " +
                                                    std::to_string(free) + " of its " +
                                                    std::to_string(total) + " are free.");
}

TenonStatus Allocate(TenonDevice* device, size_t size, void** memory) {
  return GuardOn(device->gpu.ordinal, [&] {
    // An atomic update of one or two bytes reads and writes the whole word around them.
    const size_t whole_words = std::max({size, size_t{4}, (size + 3) / 4 * 4});
    const hip::Result result = Api().Malloc.unchecked(memory, whole_words);
    if (result == hip::Result::kOutOfMemory) ReportFull(size);
    hip::Check(result, Api().Malloc.name);
  });
}

void Release(TenonDevice* device, void* memory, size_t /*size*/) {
  GuardOn(device->gpu.ordinal, [&] { Api().Free.unchecked(memory); });
}

TenonStatus AllocatePinned(TenonDevice* device, size_t size, void** memory) {
  return GuardOn(device->gpu.ordinal,
                 [&] { Api().HostMalloc(memory, size, hip::kDefaultPinning); });
}

void ReleasePinned(TenonDevice* device, void* memory, size_t /*size*/) {
  GuardOn(device->gpu.ordinal, [&] { Api().HostFree.unchecked(memory); });
}

TenonStatus StreamCreate(TenonDevice* device, TenonStream** stream) {
  const int ordinal = device->gpu.ordinal;
  return GuardOn(ordinal, [&] {
    *stream = new TenonStream{
        .ordinal = ordinal,
        .handle = hip::Create<hip::Stream>(Api().StreamCreateWithFlags, hip::kNonBlockingStream)};
  });
}

TenonStatus Copy(TenonStream* stream, TenonCopyKind kind, void* to, const void* from, size_t size) {
  if (size == 0) return TENON_OK;
  int direction = hip::kDeviceToDevice;
  if (kind == TENON_COPY_TO_DEVICE) direction = hip::kHostToDevice;
  if (kind == TENON_COPY_TO_HOST) direction = hip::kDeviceToHost;
  return GuardOn(stream->ordinal,
                 [&] { Api().MemcpyAsync(to, from, size, direction, stream->handle.get()); });
}

TenonStatus Launch(TenonStream* stream, const TenonLaunch* launch) {
  return GuardOn(stream->ordinal, [&] {
    if (launch->kernel == nullptr) driver::Reject("A launch needs a kernel.");
    reinterpret_cast<Kernel*>(launch->kernel)->Launch(stream->handle.get(), *launch);
  });
}

TenonStatus EventRecord(TenonStream* stream, TenonEvent** event) {
  return GuardOn(stream->ordinal, [&] {
    auto handle = hip::Create<hip::Event>(Api().EventCreateWithFlags, hip::kEventWithoutTiming);
    Api().EventRecord(handle.get(), stream->handle.get());
    *event = new TenonEvent{std::move(handle)};
  });
}

TenonStatus EventQuery(TenonEvent* event, int32_t* complete) {
  return Guard([&] {
    const hip::Result result = Api().EventQuery.unchecked(event->handle.get());
    if (result != hip::Result::kNotReady) hip::Check(result, Api().EventQuery.name);
    *complete = result == hip::Result::kSuccess ? 1 : 0;
  });
}

TenonStatus EventWait(TenonEvent* event) {
  return Guard([&] { Api().EventSynchronize(event->handle.get()); });
}

TenonStatus StreamWait(TenonStream* stream, TenonEvent* event) {
  return GuardOn(stream->ordinal,
                 [&] { Api().StreamWaitEvent(stream->handle.get(), event->handle.get(), 0); });
}

TenonStatus ModuleLoad(TenonDevice* device, const TenonBytes* objects, size_t object_count,
                       TenonModule** module) {
  return Guard([&] { *module = new TenonModule(device->gpu, {objects, object_count}); });
}

TenonStatus ModuleKernel(TenonModule* module, const char* name, TenonKernel** kernel) {
  return Guard([&] { *kernel = reinterpret_cast<TenonKernel*>(&module->Find(name)); });
}

TenonStatus KernelSpillBytes(TenonKernel* kernel, uint64_t* bytes) {
  return Guard([&] {
    int private_bytes = 0;
    Api().FuncGetAttribute(&private_bytes, hip::kKernelPrivateBytes,
                           reinterpret_cast<Kernel*>(kernel)->handle);
    *bytes = private_bytes;
  });
}

const char* CollectiveLibrary(TenonDevice* /*device*/) {
  const char* name = nullptr;
  Guard([&] { name = rccl::IsUsable() ? "RCCL" : nullptr; });
  return name;
}

TenonStatus GroupId(TenonDevice* device, TenonGroupId* id) {
  return GuardOn(device->gpu.ordinal, [&] { rccl::Api().GetUniqueId(id); });
}

TenonStatus CommunicatorJoin(TenonDevice* device, const TenonGroupId* id, int32_t members,
                             int32_t member, TenonCommunicator** communicator) {
  return GuardOn(device->gpu.ordinal,
                 [&] { *communicator = new TenonCommunicator(*id, members, member); });
}

TenonStatus CommunicatorSubmit(TenonCommunicator* communicator, TenonStream* stream,
                               const TenonCollective* collective) {
  return GuardOn(stream->ordinal, [&] { communicator->Submit(*collective, stream->handle.get()); });
}

TenonStatus CommunicatorQuery(TenonCommunicator* communicator, int32_t* busy) {
  return Guard([&] { *busy = communicator->IsBusy() ? 1 : 0; });
}

template <void (Communicator::*kEnd)()>
void CommunicatorEnd(TenonCommunicator* communicator) {
  Guard([&] { (communicator->*kEnd)(); });
  delete communicator;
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
    .collective_library = CollectiveLibrary,
    .group_id = GroupId,
    .communicator_join = CommunicatorJoin,
    .communicator_submit = CommunicatorSubmit,
    .communicator_query = CommunicatorQuery,
    .communicator_abort = CommunicatorEnd<&Communicator::Abort>,
    .communicator_destroy = CommunicatorEnd<&Communicator::Destroy>,
    .allocate_pinned = AllocatePinned,
    .release_pinned = ReleasePinned,
};

}  // namespace
}  // namespace tenon::rocm

extern "C" [[gnu::visibility("default")]] const TenonDriver* TenonGetDriver() {
  return &tenon::rocm::kDriver;
}
