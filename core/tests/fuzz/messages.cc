// Reads any bytes as each protobuf message that clients pass: compile options and a topology.
#include "pjrt/messages.h"

#include <cstdlib>

#include "base/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tenon::pjrt;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    ParseCompileOptions(bytes);
    const Topology topology = ParseTopology(bytes);
    if (ParseTopology(EncodeTopology(topology)) != topology) std::abort();
  } catch (const tenon::Error&) {
    return 0;
  }
  return 0;
}
