// Settings, and the files in which `tools/emulate` looks for faults.
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <mutex>

#include "standin.h"

namespace standin {
namespace {

std::string ReportPath(const char* kind) {
  const char* folder = std::getenv("STANDIN_REPORTS");
  return folder != nullptr ? std::string(folder) + '/' + std::to_string(getpid()) + kind : "";
}

void RedirectStandardError() {
  // Never destroyed: the checker writes from a destructor that runs later.
  static auto* const file = new std::ofstream(ReportPath(".leaks"));
  if (*file) std::cerr.rdbuf(file->rdbuf());
}

}  // namespace

uint64_t Setting(const char* name, uint64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' ? std::strtoull(text, nullptr, 0) : fallback;
}

uint64_t MemoryBytes() { return Setting("STANDIN_MEMORY", uint64_t{32} << 30U); }

ze_result_t Misuse(const std::string& what, ze_result_t result) {
  std::cerr << "Level Zero stand-in: " << what << '\n';
  std::ofstream(ReportPath(".misuse"), std::ios::app) << what << '\n';
  return result;
}

void CaptureLeakReport() {
  static std::once_flag once;
  std::call_once(once, [] { std::atexit(RedirectStandardError); });
}

}  // namespace standin
