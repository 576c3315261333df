#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include "runtime/idle_memory.h"

int main(int count, char** arguments) {
  tenon::IdleMemory::Shared().SetPeriod({});  // time passes only when a test says so
  return doctest::Context(count, arguments).run();
}
