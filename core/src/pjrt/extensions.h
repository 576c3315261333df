// The binary layout of PJRT's FFI and layouts extensions, whose headers no wheel ships.
#ifndef TENON_PJRT_EXTENSIONS_H_
#define TENON_PJRT_EXTENSIONS_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "base/array_type.h"
#include "pjrt_c_api.h"
#include "runtime/ffi_host.h"

namespace tenon::pjrt {

struct Layout {
  std::vector<int64_t> minor_to_major;
};
struct SerializedLayout;

class LayoutList {
 public:
  void Add(const ArrayType& type) {
    pointers_.push_back(&layouts_.emplace_back(Layout{type.MinorToMajor()}));
  }
  const std::vector<Layout*>& pointers() const { return pointers_; }

 private:
  std::deque<Layout> layouts_;
  std::vector<Layout*> pointers_;
};

struct LayoutDestroyArgs {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  Layout* layout;
};

struct LayoutSerializeArgs {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  Layout* layout;
  const char* bytes;
  size_t size;
  SerializedLayout* serialized;
  void (*deleter)(SerializedLayout*);
};

struct DefaultLayoutArgs {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  void* client_or_topology;
  PJRT_Buffer_Type element;
  const int64_t* dims;
  size_t rank;
  Layout* layout;
};

struct BufferLayoutArgs {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  PJRT_Buffer* buffer;
  Layout* layout;
};

struct ExecutableLayoutsArgs {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  PJRT_Executable* executable;
  size_t count;
  Layout* const* layouts;
};

struct LayoutsExtension {
  PJRT_Extension_Base base;
  PJRT_Error* (*destroy)(LayoutDestroyArgs*);
  PJRT_Error* (*serialize)(LayoutSerializeArgs*);
  PJRT_Error* (*client_default)(DefaultLayoutArgs*);
  PJRT_Error* (*of_buffer)(BufferLayoutArgs*);
  PJRT_Error* (*topology_default)(DefaultLayoutArgs*);
  PJRT_Error* (*of_outputs)(ExecutableLayoutsArgs*);
  PJRT_Error* (*of_parameters)(ExecutableLayoutsArgs*);
};

struct FfiTypeInfo {
  void (*deleter)(void*);
};

struct FfiTypeArgs {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  const char* name;
  size_t name_size;
  int64_t type_id;
  const FfiTypeInfo* info;
};

struct FfiUserDataArgs {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  PJRT_ExecuteContext* context;
  ffi::UserData user_data;
};

struct FfiHandlerArgs {
  size_t struct_size;
  const char* name;
  size_t name_size;
  ffi::HandlerFunction handler;
};

struct FfiExtension {
  PJRT_Extension_Base base;
  PJRT_Error* (*register_type)(FfiTypeArgs*);
  PJRT_Error* (*add_user_data)(FfiUserDataArgs*);
  PJRT_Error* (*register_handler)(FfiHandlerArgs*);
};

// Links the profiler extension in front of `next`.
PJRT_Extension_Base* ProfilerExtension(PJRT_Extension_Base* next);

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_EXTENSIONS_H_
