// The types that PJRT leaves opaque, and how an entry point is made from a function that throws.
#ifndef TENON_PJRT_OBJECTS_H_
#define TENON_PJRT_OBJECTS_H_

#include <deque>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "pjrt/api.h"
#include "pjrt/messages.h"
#include "runtime/buffer.h"
#include "runtime/client.h"
#include "runtime/exit_hook.h"

struct PJRT_Error {
  tenon::Error error;
};

struct PJRT_Event {
  tenon::EventPtr event;
};

struct PJRT_Memory {
  PJRT_Device* device;
  tenon::Device* holder;  // that device, or the host's memory
  int id;
  int kind_id;
  std::string_view kind;
  std::string text;
};

struct PJRT_DeviceDescription {
  int id;
  int process;
  int ordinal;  // among its process's devices
  std::string kind;
  std::string short_text;
  std::string text;
};

struct PJRT_Device {
  PJRT_Client* client;
  tenon::Device* device;  // null if it is another process's
  PJRT_DeviceDescription description;
  std::vector<PJRT_Memory*> memories;  // the default first
};

struct PJRT_TopologyDescription {
  explicit PJRT_TopologyDescription(tenon::pjrt::Topology described);
  PJRT_TopologyDescription(const PJRT_TopologyDescription&) = delete;
  PJRT_TopologyDescription& operator=(const PJRT_TopologyDescription&) = delete;
  ~PJRT_TopologyDescription() = default;

  tenon::pjrt::Topology topology;
  std::string platform_version;
  std::deque<PJRT_DeviceDescription> owned_descriptions;
  std::vector<PJRT_DeviceDescription*> descriptions;
  PJRT_NamedValue target_attribute;
};

struct PJRT_Client {
  std::unique_ptr<PJRT_TopologyDescription> topology;
  std::shared_ptr<tenon::Client> client;  // queued calls share it
  std::deque<PJRT_Device> owned_devices;
  std::deque<PJRT_Memory> owned_memories;
  std::vector<PJRT_Device*> devices;        // of every process, by id
  std::vector<PJRT_Device*> local_devices;  // by ordinal
  int process = 0;
  std::vector<PJRT_Memory*> memories;
  std::optional<tenon::ExitHook> at_exit;  // if a device is asynchronous
};

struct PJRT_Buffer {
  PJRT_Buffer(PJRT_Memory* where, std::shared_ptr<const tenon::ArrayType> type,
              tenon::Contents contents)
      : memory(where), buffer(*where->holder, std::move(type), std::move(contents)) {
    if (where->holder->is_synchronous()) return;
    at_exit.emplace(tenon::ExitStage::kRelease, [this] { buffer.Delete(); });
  }

  PJRT_Memory* memory;
  tenon::Buffer buffer;
  // Of a transfer manager. No stream orders it, so whatever reads the buffer first waits for it.
  tenon::EventPtr filled;
  std::once_flag layout_listed;
  std::vector<int64_t> minor_to_major;
  std::optional<tenon::ExitHook> at_exit;
};

struct PJRT_ExecuteContext {
  std::vector<tenon::ffi::UserData> user_data;
};

// The size of a caller's struct says which of its members exist.
#define TENON_SIZE_TO(Struct, member) (offsetof(Struct, member) + sizeof(decltype(Struct::member)))
#define TENON_HAS(args, member) \
  ((args).struct_size >= TENON_SIZE_TO(std::remove_cvref_t<decltype(args)>, member))

// Fills the table's entry `name` with `function`, which takes the arguments by reference and may
// throw. The caller's struct must reach `last_member`, or else be complete.
#define TENON_BIND_TO(table, name, function, last_member) \
  TENON_BIND_SIZED(table, name, function, TENON_SIZE_TO(name##_Args, last_member))
#define TENON_BIND(table, name, function) \
  TENON_BIND_SIZED(table, name, function, name##_Args_STRUCT_SIZE)
#define TENON_BIND_SIZED(table, name, function, size) \
  (table).name = [](name##_Args* args) { return tenon::pjrt::Enter(#name, args, size, function); }

namespace tenon::pjrt {

// Turns the exception being handled into an error for the caller to own.
PJRT_Error* CurrentError();
PJRT_Error* ShortArguments(const char* name, size_t size, size_t needed);

template <typename Args>
PJRT_Error* Enter(const char* name, Args* args, size_t needed, void (*function)(Args&)) {
  if (args == nullptr || args->struct_size < needed) {
    return ShortArguments(name, args != nullptr ? args->struct_size : 0, needed);
  }
  try {
    function(*args);
    return nullptr;
  } catch (const std::exception&) {
    return CurrentError();
  }
}

// A forked child must leave its parent's asynchronous devices alone: it has none of their threads.
template <typename Object>
void DestroyUnlessInherited(Object* object) {
  if (object != nullptr && !(object->at_exit && object->at_exit->is_inherited())) delete object;
}

inline void SetString(std::string_view text, const char*& data, size_t& size) {
  data = text.data();
  size = text.size();
}

template <typename T>
void SetList(const std::vector<T>& items, const T*& data, size_t& size) {
  data = items.data();
  size = items.size();
}

const Environment& CurrentEnvironment();
PJRT_NamedValue NamedValue(std::string_view name, PJRT_NamedValue_Type type);
// Ignores other options, since JAX passes the same ones to every plugin.
ClientOptions ReadClientOptions(std::span<const PJRT_NamedValue> values);
// Refuses what Tenon cannot compile.
std::string_view SourceOf(const PJRT_Program* program);
// Throws unless the options ask for as many replicas and partitions as the program has.
void CheckSpread(const Program& program, const CompileOptions& options);
PJRT_Event* NewEvent(EventPtr event);
PJRT_Device* FindDevice(const PJRT_Client& client, int64_t id);
// `layout` may be null, for row-major.
std::shared_ptr<const ArrayType> MakeType(PJRT_Buffer_Type element, std::span<const int64_t> dims,
                                          const PJRT_Buffer_MemoryLayout* layout);
// The memory, or else the device's default one.
PJRT_Memory* ChooseMemory(const PJRT_Client* client, PJRT_Device* device, PJRT_Memory* memory);
// An empty kind is the default.
PJRT_Memory* FindMemory(const PJRT_Device& device, std::string_view kind);

void BindEvents(PJRT_Api& api);
void BindClient(PJRT_Api& api);
void BindDevices(PJRT_Api& api);
void BindBuffers(PJRT_Api& api);
void BindTransferManager(PJRT_Api& api);
void BindExecutable(PJRT_Api& api);
void BindLoadedExecutable(PJRT_Api& api);
void BindTopologies(PJRT_Api& api);
void BindExtensions(PJRT_Api& api);

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_OBJECTS_H_
