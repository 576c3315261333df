// Runs the tests of the suite named on the command line, or all.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "check.h"
#include "runtime/idle_memory.h"

namespace tenon::testing {
namespace {

struct Test {
  std::string_view suite;
  const char* name;
  void (*body)();
};

std::vector<Test>& Tests() {
  static std::vector<Test> tests;
  return tests;
}

}  // namespace

bool AddTest(std::string_view suite, const char* name, void (*body)()) {
  Tests().push_back({suite, name, body});
  return true;
}

void Check(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  std::abort();
}

bool Matches(const Error& error, Code code, std::string_view words) {
  if (error.code() == code && std::string_view(error.what()).find(words) != std::string::npos) {
    return true;
  }
  std::fprintf(stderr, "got error %d: %s\n", static_cast<int>(error.code()), error.what());
  return false;
}

}  // namespace tenon::testing

int main(int count, char** arguments) {
  tenon::IdleMemory::Shared().SetPeriod({});  // time passes only when a test says so
  int ran = 0;
  for (const auto& test : tenon::testing::Tests()) {
    if (count > 1 && test.suite != arguments[1]) continue;
    std::fprintf(stderr, "%s\n", test.name);
    test.body();
    ++ran;
  }
  return ran > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
