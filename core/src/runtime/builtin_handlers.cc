#include "runtime/builtin_handlers.h"

#include <atomic>
#include <cstring>

#include "base/array_type.h"
#include "base/error.h"

namespace tenon {
namespace {

// Gives `stablehlo.rng` a new key each time that it runs.
ffi::Status NextSeed(ffi::CallFrame* frame) {
  static std::atomic<uint64_t> counter = 0;
  const ffi::Buffers& results = frame->results;
  if (results.size != 1 || results.items[0]->rank != 0 ||
      results.items[0]->element != ElementType::Named("uint64").xla_code) {
    return new Error(Code::kInvalidArgument, "tenon_next_seed returns one uint64.");
  }
  const uint64_t seed = counter.fetch_add(1, std::memory_order_relaxed);
  std::memcpy(results.items[0]->data, &seed, sizeof seed);
  return nullptr;
}

}  // namespace

ffi::Handler ResolveHandler(std::string_view target, Host& host) {
  if (target == "tenon_next_seed") return {.execute = NextSeed};
  return host.FindHandler(target);
}

}  // namespace tenon
