// The services that XLA FFI handlers call back for.
#ifndef TENON_RUNTIME_FFI_HOST_H_
#define TENON_RUNTIME_FFI_HOST_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "runtime/ffi_abi.h"

namespace tenon::ffi {

struct Handler {
  HandlerFunction instantiate = nullptr;
  HandlerFunction execute = nullptr;
  // Handlers written for XLA expect several narrow elements to a byte.
  bool packs_sub_byte = true;
  // It runs the user's code in the `Host`, as a Python callback does.
  bool calls_host = false;
};

// A value that the PJRT client attaches to one execution.
struct UserData {
  int64_t type_id;
  void* data;
};

// What a handler made when it was instantiated.
struct State {
  int64_t type_id = 0;
  std::shared_ptr<void> object;
};

struct Context {
  State* state = nullptr;
  Stage stage = Stage::kExecute;
  std::span<const UserData> user_data;
  int64_t callback_table = 0;  // as in `RunOptions`
  int64_t run_id = 0;
  int32_t device_ordinal = 0;
  bool calls_host = false;  // as in the handler
};

const Api& HostApi();

// Records how to free states of a type, and returns its id. An id of 0 asks for a new one.
int64_t RegisterType(std::string_view name, int64_t type_id, void (*deleter)(void*));

}  // namespace tenon::ffi

#endif  // TENON_RUNTIME_FFI_HOST_H_
