// The binary layout of the XLA FFI, as far as a host needs it: version 0.3, which jaxlib 0.10
// ships, and the entries that 0.5 appends. Declaring it here keeps jaxlib out of the build. The
// tests call handlers that are compiled against the installed jaxlib's own headers.
#ifndef TENON_RUNTIME_FFI_ABI_H_
#define TENON_RUNTIME_FFI_ABI_H_

#include <cstddef>
#include <cstdint>

namespace tenon {
class Error;
class Event;
}  // namespace tenon

namespace tenon::ffi {

// To handlers these three are opaque.
using Status = Error*;  // null for success
using Future = Event;
struct Context;

struct Header {
  size_t struct_size = 0;
  void* extension = nullptr;
};

struct Span {
  const char* data;
  size_t size;
};

struct Buffer {
  Header header;
  int32_t element;
  void* data;
  int64_t rank;
  const int64_t* dims;
};

struct Scalar {
  int32_t element;
  const void* value;
};

struct Array {
  int32_t element;
  size_t size;
  const void* data;
};

inline constexpr int32_t kBufferKind = 1;
inline constexpr int32_t kScalarKind = 3;

struct Buffers {
  Header header;
  int64_t size;
  const int32_t* kinds;
  Buffer* const* items;
};

struct Attributes {
  Header header;
  int64_t size;
  const int32_t* kinds;
  const Span* const* names;
  const void* const* values;
};

enum class Stage : int32_t { kInstantiate = 0, kExecute = 3 };

struct Api;

struct CallFrame {
  Header header;
  const Api* api;
  Context* context;
  Stage stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
  Future* future;  // set by a handler that finishes later; not counted in `struct_size`
};

using HandlerFunction = Status (*)(CallFrame*);

struct TypeInfo {
  Header header;
  void (*deleter)(void*);
};

struct ErrorCreateArgs {
  Header header;
  const char* message;
  int32_t code;
};

struct ErrorArgs {
  Header header;
  Status error;
  const char* message;  // not in the arguments of `error_destroy`
  int32_t code;         // since 0.5
};

struct TypeRegisterArgs {
  Header header;
  Span name;
  int64_t* type_id;
  const TypeInfo* info;
};

struct UserDataArgs {
  Header header;
  Context* context;
  const int64_t* type_id;
  void* data;
};

struct StateArgs {
  Header header;
  Context* context;
  Stage stage;
  const int64_t* type_id;
  void* state;
};

struct AllocateArgs {
  Header header;
  Context* context;
  size_t size;
  size_t alignment;
  void* data;
};

struct FreeArgs {
  Header header;
  Context* context;
  size_t size;
  void* data;
};

struct ScheduleArgs {
  Header header;
  Context* context;
  void (*task)(void*);
  void* data;
};

struct FutureArgs {
  Header header;
  Future* future;
  Status error;  // only in the arguments of `future_set_error`
};

struct FindExtensionArgs {
  Header header;
  Context* context;
  int64_t type;
  const void* extension;
};

// The arguments of the functions that ask the context for one value.
template <typename Value>
struct QueryArgs {
  Header header;
  Context* context;
  Value value;
};

struct Api {
  Header header;
  struct {
    Header header;
    int32_t major;
    int32_t minor;
  } version;
  const void* internal_api;

  Status (*error_create)(ErrorCreateArgs*);
  void (*error_details)(ErrorArgs*);
  void (*error_destroy)(ErrorArgs*);
  Status (*handler_register)(Header*);
  Status (*stream_get)(QueryArgs<void*>*);
  Status (*type_register)(TypeRegisterArgs*);
  Status (*user_data_get)(UserDataArgs*);
  Status (*state_set)(StateArgs*);
  Status (*state_get)(StateArgs*);
  Status (*memory_allocate)(AllocateArgs*);
  Status (*memory_free)(FreeArgs*);
  Status (*pool_schedule)(ScheduleArgs*);
  Status (*pool_size)(QueryArgs<int64_t*>*);
  Status (*future_create)(FutureArgs*);
  Status (*future_set_available)(FutureArgs*);
  Status (*future_set_error)(FutureArgs*);
  Status (*run_id_get)(QueryArgs<int64_t>*);
  Status (*device_ordinal_get)(QueryArgs<int32_t>*);
  Status (*find_extension)(FindExtensionArgs*);
  Status (*custom_options_get)(QueryArgs<const Attributes*>*);
};

}  // namespace tenon::ffi

#endif  // TENON_RUNTIME_FFI_ABI_H_
