#include "rccl.h"

#include <cstdio>
#include <optional>
#include <string>

#include "gpus.h"
#include "tenon/guard.h"

namespace tenon::rocm::rccl {
namespace {

using driver::Setting;

[[noreturn]] void Decline(const std::string& cause) {
  throw driver::Error(TENON_UNAVAILABLE, cause);
}

driver::Error Lacks(const std::string& function) {
  return {TENON_UNAVAILABLE, "RCCL has no " + function + ". Tenon needs that of ROCm 6 or later."};
}

// Empty if none is installed.
std::optional<driver::SharedLibrary> OpenLibrary(const std::string& chosen) {
  for (const std::string& folder : LibraryFolders()) {
    driver::SharedLibrary library(chosen.empty() ? folder + "librccl.so.1" : chosen, Lacks);
    if (library.is_open()) return library;
    if (!chosen.empty() || !library.is_absent()) {
      Decline("RCCL does not load (" + library.failure() + ").");
    }
  }
  return std::nullopt;
}

std::string DescribeFailure(const Functions& api, Result result, const std::string& function) {
  std::string text = function + ": " + api.GetErrorString(result);
  const char* detail = api.GetLastError(nullptr);
  if (detail != nullptr && *detail != '\0') text += std::string("; ") + detail;
  return text;
}

// RCCL initialises itself in the first call that needs it. That must be tried only once: when it
// fails, 2.20 and 2.21 keep a lock, and the next try waits for ever.
void Start(const Functions& api) {
  TenonGroupId unused{};
  const Result result = api.GetUniqueId.unchecked(&unused);
  if (result == Result::kSuccess) return;
  hip::ForgetFailure();
  std::string text =
      "RCCL does not start (" + DescribeFailure(api, result, api.GetUniqueId.name) + ").";
  // Not set for the user: it is read when HIP starts, and holds back much device memory.
  if (Setting("HSA_NO_SCRATCH_RECLAIM") != "1") {
    text +=
        " On older GPU firmware, that of ROCm 7.2 needs HSA_NO_SCRATCH_RECLAIM=1: set it, or "
        "update the firmware.";
  }
  Decline(text +
          " NCCL_SOCKET_IFNAME must name an interface that is up. NCCL_DEBUG=WARN says more.");
}

std::optional<Functions> Load() {
  const std::string chosen = Setting("TENON_RCCL");
  const auto library = chosen != "off" ? OpenLibrary(chosen) : std::nullopt;
  if (!library) return std::nullopt;
  Functions functions;
#define TENON_RESOLVE_RCCL(name, ...) library->Find(functions.name);
  TENON_RCCL_FUNCTIONS(TENON_RESOLVE_RCCL)
#undef TENON_RESOLVE_RCCL
  library->Find("ncclGetErrorString", functions.GetErrorString);
  library->Find("ncclGetLastError", functions.GetLastError);
  // Left to itself it listens on a public interface, even for the devices of one process.
  if (Setting("NCCL_SOCKET_IFNAME").empty()) {
    Decline(
        "RCCL is installed, but it listens on the network. To use it, name an interface in "
        "NCCL_SOCKET_IFNAME: lo for one machine.");
  }
  Start(functions);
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
  throw driver::Error(
      TENON_UNAVAILABLE,
      "RCCL failed (" + DescribeFailure(Api(), result, function) +
          "). NCCL_DEBUG=WARN says more, and TENON_RCCL=off sends collectives through the host.");
}

}  // namespace tenon::rocm::rccl
