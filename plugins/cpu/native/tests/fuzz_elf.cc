// Links any bytes as an object, alone and beside a copy. Nothing that is loaded is run.
#include <array>

#include "module.h"
#include "tenon/guard.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tenon::cpu;
  static CodeMemory memory;
  static const SymbolTable runtime;
  const std::array<TenonBytes, 2> objects{{{data, size}, {data, size}}};
  try {
    const Module alone(std::span(objects).first(1), runtime, memory);
    const Module pair(objects, runtime, memory);
    static_cast<void>(pair.Find("sample"));
  } catch (const tenon::driver::Error&) {
    return 0;
  }
  return 0;
}
