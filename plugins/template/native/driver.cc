// The driver: Tenon's table of C functions, on top of the SDK. driver.h says what each must do.
#include "tenon/driver.h"

#include <cstring>
#include <future>
#include <string>
#include <vector>

#include "simulator.h"

// Tenon never looks inside these.
struct TenonDevice {};
struct TenonStream : simulator::Queue {};
struct TenonEvent : std::shared_future<void> {};
struct TenonModule : std::vector<simulator::Code> {};

namespace {

thread_local std::string last_error;

TenonStatus Fail(TenonStatus status, const std::string& message) {
  last_error = message;
  return status;
}

// No exception may cross the C interface.
TenonStatus Guard(auto body) {
  try {
    body();
    return TENON_OK;
  } catch (const std::invalid_argument& error) {
    return Fail(TENON_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return Fail(TENON_INTERNAL, error.what());
  }
}

TenonStatus CountDevices(int32_t /*wanted*/, int32_t* count) {
  *count = 1;  // With no hardware, fail with TENON_UNAVAILABLE, and JAX goes on without it.
  return TENON_OK;
}

TenonStatus OpenDevice(int32_t ordinal, TenonDevice** device) {
  if (ordinal != 0) return Fail(TENON_INVALID_ARGUMENT, "There is only device 0.");
  return Guard([&] { *device = new TenonDevice; });
}

TenonStatus DescribeDevice(TenonDevice* /*device*/, TenonDeviceInfo* info) {
  info->kind = "Template simulator";
  info->target = "chip=simulator";  // `Backend.code_generator` receives this
  info->memory_bytes = simulator::kMemoryBytes;
  info->flags = 0;
  return TENON_OK;
}

TenonStatus Allocate(TenonDevice* /*device*/, size_t size, void** memory) {
  *memory = simulator::Allocate(size);
  if (*memory != nullptr) return TENON_OK;
  return Fail(TENON_RESOURCE_EXHAUSTED, "No room for " + std::to_string(size) + " bytes.");
}

TenonStatus CreateStream(TenonDevice* /*device*/, TenonStream** stream) {
  return Guard([&] { *stream = new TenonStream; });
}

TenonStatus Copy(TenonStream* stream, TenonCopyKind, void* to, const void* from, size_t size) {
  return Guard([&] { stream->Submit([=] { std::memcpy(to, from, size); }); });
}

TenonStatus Launch(TenonStream* stream, const TenonLaunch* launch) {
  return Guard([&] {
    // The launch and its list of arguments are gone by the time that the kernel runs.
    const std::vector arguments(launch->arguments, launch->arguments + launch->argument_count);
    const auto kernel = reinterpret_cast<simulator::Kernel>(launch->kernel);
    stream->Submit([kernel, arguments, cores = launch->grid[0], stop = launch->stop] {
      for (uint32_t core = 0; core < cores; ++core) kernel(arguments.data(), core, stop);
      ++simulator::kernels_run;
    });
  });
}

TenonStatus RecordEvent(TenonStream* stream, TenonEvent** event) {
  return Guard([&] {
    const auto reached = std::make_shared<std::promise<void>>();
    *event = new TenonEvent{reached->get_future()};
    stream->Submit([reached] { reached->set_value(); });
  });
}

TenonStatus QueryEvent(TenonEvent* event, int32_t* complete) {
  *complete = event->wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return TENON_OK;
}

TenonStatus WaitOnStream(TenonStream* stream, TenonEvent* event) {
  return Guard([&] { stream->Submit([reached = *event] { reached.wait(); }); });
}

TenonStatus LoadModule(TenonDevice*, const TenonBytes* objects, size_t count,
                       TenonModule** module) {
  return Guard([&] {
    TenonModule loaded;
    for (size_t i = 0; i < count; ++i) {
      loaded.push_back(simulator::Load(objects[i].data, objects[i].size));
    }
    *module = new TenonModule(std::move(loaded));
  });
}

TenonStatus FindKernel(TenonModule* module, const char* name, TenonKernel** kernel) {
  for (const simulator::Code& code : *module) {
    *kernel = reinterpret_cast<TenonKernel*>(simulator::Find(code, name));
    if (*kernel != nullptr) return TENON_OK;
  }
  return Fail(TENON_INVALID_ARGUMENT, std::string("No kernel is named ") + name + ".");
}

constexpr TenonDriver kDriver = {
    .struct_size = sizeof(TenonDriver),
    .abi_version = TENON_DRIVER_ABI_VERSION,
    .last_error = [] { return last_error.c_str(); },
    .device_count = CountDevices,
    .device_open = OpenDevice,
    .device_close = [](TenonDevice* device) { delete device; },
    .device_describe = DescribeDevice,
    .allocate = Allocate,
    .release = [](TenonDevice*, void* memory, size_t size) { simulator::Release(memory, size); },
    .stream_create = CreateStream,
    .stream_destroy = [](TenonStream* stream) { delete stream; },
    .copy = Copy,
    .launch = Launch,
    .event_record = RecordEvent,
    .event_query = QueryEvent,
    .event_wait = [](TenonEvent* event) { return Guard([&] { event->wait(); }); },
    .stream_wait = WaitOnStream,
    .event_destroy = [](TenonEvent* event) { delete event; },
    .module_load = LoadModule,
    .module_kernel = FindKernel,
    .module_unload = [](TenonModule* module) { delete module; },
};

}  // namespace

extern "C" [[gnu::visibility("default")]] const TenonDriver* TenonGetDriver() { return &kDriver; }
