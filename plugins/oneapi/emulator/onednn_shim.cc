// Stands in for a Level Zero build of oneDNN. It links to a real CPU-only build, which supplies
// every other function, and reaches device memory only through copies on the caller's list.
#include <level_zero/ze_api.h>
#include <oneapi/dnnl/dnnl_ze.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <span>

namespace {

// What one of oneDNN's objects was made from. An entry lasts until its address is used again.
template <typename Key, typename Value>
class Origins {
 public:
  void Set(Key key, Value value) {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
  }

  Value Get(Key key) {
    const std::lock_guard lock(mutex_);
    return values_[key];
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> values_;
};

Origins<dnnl_engine_t, ze_context_handle_t> contexts;
Origins<dnnl_stream_t, ze_command_list_handle_t> lists;
Origins<dnnl_memory_t, void*> device_pointers;

bool IsDeviceMemory(ze_context_handle_t context, const void* pointer) {
  ze_memory_allocation_properties_t properties{};
  properties.stype = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES;
  return zeMemGetAllocProperties(context, pointer, &properties, nullptr) == ZE_RESULT_SUCCESS &&
         properties.type == ZE_MEMORY_TYPE_DEVICE;
}

// Scratch memory is written too, so that an overlap with a live array would show.
bool IsWritten(const dnnl_exec_arg_t& argument) {
  return argument.arg == DNNL_ARG_DST || argument.arg == DNNL_ARG_SCRATCHPAD;
}

bool Wait(ze_context_handle_t context, ze_command_list_handle_t list) {
  const ze_event_pool_desc_t pool_desc{ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, nullptr,
                                       ZE_EVENT_POOL_FLAG_HOST_VISIBLE, 1};
  const ze_event_desc_t event_desc{ZE_STRUCTURE_TYPE_EVENT_DESC, nullptr, 0,
                                   ZE_EVENT_SCOPE_FLAG_HOST, 0};
  ze_event_pool_handle_t pool = nullptr;
  ze_event_handle_t event = nullptr;
  const bool succeeded =
      zeEventPoolCreate(context, &pool_desc, 0, nullptr, &pool) == ZE_RESULT_SUCCESS &&
      zeEventCreate(pool, &event_desc, &event) == ZE_RESULT_SUCCESS &&
      zeCommandListAppendBarrier(list, event, 0, nullptr) == ZE_RESULT_SUCCESS &&
      zeEventHostSynchronize(event, UINT64_MAX) == ZE_RESULT_SUCCESS;
  if (event != nullptr) zeEventDestroy(event);
  if (pool != nullptr) zeEventPoolDestroy(pool);
  return succeeded;
}

enum class Direction { kToHost, kToDevice };

bool CopyAndWait(dnnl_stream_t stream, std::span<const dnnl_exec_arg_t> arguments,
                 Direction direction) {
  const bool to_host = direction == Direction::kToHost;
  ze_command_list_handle_t list = lists.Get(stream);
  bool succeeded = true;
  for (const dnnl_exec_arg_t& argument : arguments) {
    if (!to_host && !IsWritten(argument)) continue;
    const_dnnl_memory_desc_t layout = nullptr;
    void* host = nullptr;
    dnnl_memory_get_memory_desc(argument.memory, &layout);
    dnnl_memory_get_data_handle(argument.memory, &host);
    void* device = device_pointers.Get(argument.memory);
    succeeded &= zeCommandListAppendMemoryCopy(
                     list, to_host ? host : device, to_host ? device : host,
                     dnnl_memory_desc_get_size(layout), nullptr, 0, nullptr) == ZE_RESULT_SUCCESS;
  }
  dnnl_engine_t engine = nullptr;
  dnnl_stream_get_engine(stream, &engine);
  return Wait(contexts.Get(engine), list) && succeeded;
}

}  // namespace

const dnnl_version_t* dnnl_version() {
  static const dnnl_version_t version{DNNL_VERSION_MAJOR, DNNL_VERSION_MINOR, DNNL_VERSION_PATCH,
                                      "CPU stand-in",     DNNL_CPU_RUNTIME,   DNNL_RUNTIME_ZE};
  return &version;
}

dnnl_status_t dnnl_ze_interop_engine_create(dnnl_engine_t* engine, ze_driver_handle_t driver,
                                            ze_device_handle_t device,
                                            ze_context_handle_t context) {
  if (driver == nullptr || device == nullptr || context == nullptr) return dnnl_invalid_arguments;
  if (std::getenv("ONEDNN_VERBOSE") != nullptr) {
    ze_device_properties_t properties{.stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};
    zeDeviceGetProperties(device, &properties);
    std::printf("stand-in,engine,gpu:%d\n", properties.uuid.id[0]);
  }
  const dnnl_status_t status = dnnl_engine_create(engine, dnnl_cpu, 0);
  if (status == dnnl_success) contexts.Set(*engine, context);
  return status;
}

dnnl_status_t dnnl_ze_interop_stream_create(dnnl_stream_t* stream, dnnl_engine_t engine,
                                            ze_command_list_handle_t list, int /*profiling*/) {
  if (list == nullptr) return dnnl_invalid_arguments;
  const dnnl_status_t status = dnnl_stream_create(stream, engine, dnnl_stream_in_order);
  if (status == dnnl_success) lists.Set(*stream, list);
  return status;
}

dnnl_status_t dnnl_ze_interop_memory_create(dnnl_memory_t* memory,
                                            const_dnnl_memory_desc_t memory_desc,
                                            dnnl_engine_t engine, int nhandles, void** handles) {
  if (nhandles != 1 || !IsDeviceMemory(contexts.Get(engine), handles[0])) {
    return dnnl_invalid_arguments;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto status = dnnl_memory_create(memory, memory_desc, engine, DNNL_MEMORY_ALLOCATE);
  if (status == dnnl_success) device_pointers.Set(*memory, handles[0]);
  return status;
}

dnnl_status_t dnnl_ze_interop_primitive_execute(const_dnnl_primitive_t primitive,
                                                dnnl_stream_t stream, int nargs,
                                                const dnnl_exec_arg_t* args, int ndeps,
                                                const ze_event_handle_t* /*deps*/,
                                                ze_event_handle_t* return_event) {
  if (ndeps != 0 || return_event != nullptr) return dnnl_unimplemented;
  const std::span arguments(args, nargs);
  if (!CopyAndWait(stream, arguments, Direction::kToHost)) return dnnl_runtime_error;
  dnnl_status_t status = dnnl_primitive_execute(primitive, stream, nargs, args);
  if (status == dnnl_success) status = dnnl_stream_wait(stream);
  if (status != dnnl_success) return status;
  return CopyAndWait(stream, arguments, Direction::kToDevice) ? dnnl_success : dnnl_runtime_error;
}
