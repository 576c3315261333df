// Level Zero's functions, from the loader that the machine has.
#pragma once

#include <memory>
#include <string_view>
#include <type_traits>

#include "level_zero_abi.h"
#include "tenon/loader.h"

namespace tenon::oneapi::ze {

// Throws an Error unless `result` is success. `detail` is added to its message.
void Check(Result result, std::string_view function, std::string_view detail = {});

template <typename... Parameters>
using Function = driver::Function<Result, Parameters...>;

struct Functions {
#define TENON_DECLARE(name, ...) Function<__VA_ARGS__> name{"ze" #name};
  TENON_LEVEL_ZERO_FUNCTIONS(TENON_DECLARE)
#undef TENON_DECLARE
};

// Opens the loader at the first call. Throws if there is none.
const Functions& Api();

// A failure to destroy is ignored: it comes from a lost device, which other calls report.
struct Destroy {
  void operator()(Context handle) const { Api().ContextDestroy.unchecked(handle); }
  void operator()(CommandList handle) const { Api().CommandListDestroy.unchecked(handle); }
  void operator()(EventPool handle) const { Api().EventPoolDestroy.unchecked(handle); }
  void operator()(Event handle) const { Api().EventDestroy.unchecked(handle); }
  void operator()(Module handle) const { Api().ModuleDestroy.unchecked(handle); }
  void operator()(BuildLog handle) const { Api().ModuleBuildLogDestroy.unchecked(handle); }
  void operator()(Kernel handle) const { Api().KernelDestroy.unchecked(handle); }
};

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

// Calls a function whose last parameter receives a new handle.
template <typename Handle, typename Creator, typename... Arguments>
Owned<Handle> Create(const Creator& create, Arguments... arguments) {
  Handle handle = nullptr;
  create(arguments..., &handle);
  return Owned<Handle>(handle);
}

}  // namespace tenon::oneapi::ze
