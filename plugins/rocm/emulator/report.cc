// Settings, and the files in which `tools/emulate` looks for faults.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string_view>
#include <tuple>
#include <utility>

#include "isa/address_space.h"
#include "standin.h"

namespace standin {
namespace {

// Safe in a signal handler.
void WriteLine(std::string_view line) {
  static const auto* const path = [] {
    const char* folder = std::getenv("STANDIN_REPORTS");
    return new std::string(folder != nullptr ? std::string(folder) + "/faults" : "");
  }();
  if (line.empty()) return;
  std::ignore = write(STDERR_FILENO, line.data(), line.size());
  const int file = open(path->c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  if (file < 0) return;
  std::ignore = write(file, line.data(), line.size());
  close(file);
}

struct sigaction earlier_handler;

void OnSegmentationFault(int signal, siginfo_t* info, void* /*context*/) {
  if (isa::AddressSpace::Get().IsDeviceAddress(reinterpret_cast<uintptr_t>(info->si_addr))) {
    WriteLine("HIP stand-in: the host touched device memory\n");
  }
  // The access is tried again on return, and then meets the earlier handler.
  sigaction(signal, &earlier_handler, nullptr);
  if (info->si_code <= 0) std::ignore = raise(signal);
}

std::map<std::string, int>& Live() {
  static auto* const live = new std::map<std::string, int>;
  return *live;
}

const pid_t first_process = getpid();

[[gnu::destructor]] void ReportLeaks() {
  if (getpid() != first_process) return;
  for (const auto& [kind, count] : Live()) {
    if (count != 0) Report("LEAK: " + std::to_string(count) + " of kind " + kind);
  }
}

}  // namespace

uint64_t Setting(const char* name, uint64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' ? std::strtoull(text, nullptr, 0) : fallback;
}

void Report(const std::string& what) { WriteLine("HIP stand-in: " + what + '\n'); }

void Misuse(const std::string& what, Result result) {
  Report(what);
  throw Failure{result};
}

void ReportHostAccess() {
  static bool watching = false;
  if (std::exchange(watching, true)) return;
  WriteLine("");  // Finds the file's name, which the handler could not.
  struct sigaction action = {};
  action.sa_sigaction = OnSegmentationFault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &earlier_handler);
}

void CountLive(const char* kind, int change) { Live()[kind] += change; }

}  // namespace standin
