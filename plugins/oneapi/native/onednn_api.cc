#include "onednn_api.h"

#include <variant>

#include "tenon/loader.h"

namespace tenon::oneapi::onednn {
namespace {

constexpr const char* kSetting = "TENON_ONEDNN";

driver::Error Lacks(const std::string& function) {
  return {TENON_UNIMPLEMENTED, "the oneDNN library has no " + function};
}

driver::SharedLibrary OpenLibrary() {
  const std::string chosen = driver::Setting(kSetting);
  if (chosen == "off") throw driver::Error(TENON_UNAVAILABLE, std::string(kSetting) + " is off");
  driver::SharedLibrary library(chosen.empty() ? "libdnnl.so.3" : chosen, Lacks);
  if (library.is_open()) return library;
  if (!chosen.empty()) {
    throw driver::Error(TENON_UNIMPLEMENTED,
                        std::string(kSetting) + " cannot be loaded: " + library.failure());
  }
  throw driver::Error(TENON_UNAVAILABLE, "it is not installed: " + library.failure());
}

Api LoadApi() {
  const driver::SharedLibrary library = OpenLibrary();
  Api api;
  library.Find("dnnl_version", api.version);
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
#define TENON_FIND(name, signature) library.Find("dnnl_" #name, api.name);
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
