#include "rccl.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

#include "tenon/guard.h"

namespace tenon::rocm::rccl {
namespace {

std::string Setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

[[noreturn]] void Decline(const std::string& cause) {
  throw driver::Error(TENON_UNAVAILABLE, cause);
}

// Null if none is installed. It is never closed, since it starts threads.
void* OpenLibrary(const std::string& chosen) {
  const std::string name = "librccl.so.1";
  for (const std::string& path :
       {chosen.empty() ? name : chosen, hip::InstalledLibraries() + name}) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    const std::string failure = dlerror();  // NOLINT(concurrency-mt-unsafe)
    if (!chosen.empty() || !failure.starts_with(path + ": cannot open")) {
      Decline("RCCL does not load (" + failure + ").");
    }
  }
  return nullptr;
}

template <typename Pointer>
void Resolve(void* library, const std::string& name, Pointer& function) {
  function = reinterpret_cast<Pointer>(dlsym(library, name.c_str()));
  if (function == nullptr)
    Decline("RCCL has no " + name + ". Tenon needs that of ROCm 6 or later.");
}

std::optional<Functions> Load() {
  const std::string chosen = Setting("TENON_RCCL");
  void* library = chosen != "off" ? OpenLibrary(chosen) : nullptr;
  if (library == nullptr) return std::nullopt;
  Functions functions;
#define TENON_RESOLVE_RCCL(entry, ...) \
  Resolve(library, functions.entry.name, functions.entry.unchecked);
  TENON_RCCL_FUNCTIONS(TENON_RESOLVE_RCCL)
#undef TENON_RESOLVE_RCCL
  Resolve(library, "ncclGetErrorString", functions.GetErrorString);
  Resolve(library, "ncclGetLastError", functions.GetLastError);
  // Left to itself it listens on a public interface, even for the devices of one process.
  if (Setting("NCCL_SOCKET_IFNAME").empty()) {
    Decline(
        "RCCL is installed, but it listens on the network. To use it, name an interface in "
        "NCCL_SOCKET_IFNAME: lo for one machine.");
  }
  return functions;
}

const std::optional<Functions>& Loaded() {
  static const auto functions = []() -> std::optional<Functions> {
    try {
      return Load();
    } catch (const driver::Error& error) {
      static_cast<void>(std::fprintf(
          stderr, "Tenon: %s Collectives go through the host. TENON_RCCL=off silences this.\n",
          error.what()));
      return std::nullopt;
    }
  }();
  return functions;
}

}  // namespace

bool IsUsable() { return Loaded().has_value(); }

const Functions& Api() {
  const std::optional<Functions>& functions = Loaded();
  if (!functions) Decline("RCCL is not in use.");
  return *functions;
}

void Check(Result result, const char* function) {
  if (result == Result::kSuccess || result == Result::kInProgress) return;
  hip::ForgetFailure();
  std::string text = std::string("RCCL failed (") + function + ": " + Api().GetErrorString(result);
  const char* detail = Api().GetLastError(nullptr);
  if (detail != nullptr && *detail != '\0') text += std::string("; ") + detail;
  throw driver::Error(
      TENON_UNAVAILABLE,
      text +
          "). NCCL_DEBUG=WARN says more, and TENON_RCCL=off sends collectives through the host.");
}

}  // namespace tenon::rocm::rccl
