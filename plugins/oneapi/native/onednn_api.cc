#include "onednn_api.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string_view>
#include <variant>

#include "tenon/guard.h"

namespace tenon::oneapi::onednn {
namespace {

constexpr const char* kSetting = "TENON_ONEDNN";

// It is never closed, because it may have started threads.
void* OpenLibrary() {
  const char* chosen = std::getenv(kSetting);
  const bool is_chosen = chosen != nullptr && *chosen != '\0';
  if (is_chosen && std::string_view(chosen) == "off") {
    throw driver::Error(TENON_UNAVAILABLE, std::string(kSetting) + " is off");
  }
  if (void* library = dlopen(is_chosen ? chosen : "libdnnl.so.3", RTLD_NOW | RTLD_LOCAL)) {
    return library;
  }
  const std::string cause = dlerror();
  if (is_chosen) {
    throw driver::Error(TENON_UNIMPLEMENTED, std::string(kSetting) + " cannot be loaded: " + cause);
  }
  throw driver::Error(TENON_UNAVAILABLE, "it is not installed: " + cause);
}

template <typename Function>
void Find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) {
    throw driver::Error(TENON_UNIMPLEMENTED, std::string("the oneDNN library has no ") + name);
  }
}

Api LoadApi() {
  void* library = OpenLibrary();
  Api api;
  Find(library, "dnnl_version", api.version);
  const Version& version = *api.version();
  const std::string name = "oneDNN " + std::to_string(version.major) + "." +
                           std::to_string(version.minor) + "." + std::to_string(version.patch);
  if (version.major != kMajorVersion) {
    throw driver::Error(TENON_UNIMPLEMENTED,
                        name + " is not version " + std::to_string(kMajorVersion));
  }
  // A SYCL build exports the same functions, but its kernel generators take any engine for SYCL's.
  if (version.gpu_runtime != kRuntimeLevelZero) {
    throw driver::Error(TENON_UNIMPLEMENTED, name + " was not built with ONEDNN_GPU_RUNTIME=ZE");
  }
#define TENON_FIND(name, signature) Find(library, "dnnl_" #name, api.name);
  TENON_ONEDNN_FUNCTIONS(TENON_FIND)
#undef TENON_FIND
  api.description = name + " (" + (version.hash != nullptr ? version.hash : "") + ")";
  return api;
}

std::variant<Api, driver::Error> TryToLoad() {
  try {
    return LoadApi();
  } catch (const driver::Error& error) {
    return error;
  }
}

}  // namespace

const Api& GetApi() {
  // Never destroyed, since devices may close while the process exits.
  static const auto* const outcome = new std::variant<Api, driver::Error>(TryToLoad());
  if (const auto* error = std::get_if<driver::Error>(outcome)) throw *error;
  return std::get<Api>(*outcome);
}

}  // namespace tenon::oneapi::onednn
