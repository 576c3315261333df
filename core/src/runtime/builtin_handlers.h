#ifndef TENON_RUNTIME_BUILTIN_HANDLERS_H_
#define TENON_RUNTIME_BUILTIN_HANDLERS_H_

#include <string_view>

#include "runtime/ffi_host.h"
#include "runtime/host.h"

namespace tenon {

// Adds a handler for the whole process. A name cannot be given to a second handler.
void RegisterHandler(std::string_view target, ffi::HandlerFunction execute);

// The handler for a custom call: the core's own, a registered one, or else the host's.
ffi::Handler ResolveHandler(std::string_view target, Host& host);

}  // namespace tenon

#endif  // TENON_RUNTIME_BUILTIN_HANDLERS_H_
