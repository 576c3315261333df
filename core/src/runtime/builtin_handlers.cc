#include "runtime/builtin_handlers.h"

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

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

struct HandlerTable {
  std::mutex mutex;
  std::map<std::string, ffi::HandlerFunction, std::less<>> by_name{{"tenon_next_seed", NextSeed}};
};

// Never destroyed: other threads may be compiling while the process exits.
HandlerTable& Handlers() {
  static auto* const table = new HandlerTable;
  return *table;
}

}  // namespace

void RegisterHandler(std::string_view target, ffi::HandlerFunction execute) {
  if (execute == nullptr) Fail(Code::kInvalidArgument, "The handler for ", target, " is null.");
  const std::scoped_lock lock(Handlers().mutex);
  if (Handlers().by_name.emplace(target, execute).first->second != execute) {
    Fail(Code::kInvalidArgument, "Another handler is already registered for ", target, ".");
  }
}

ffi::Handler ResolveHandler(std::string_view target, Host& host) {
  {
    HandlerTable& table = Handlers();
    const std::scoped_lock lock(table.mutex);
    if (const auto found = table.by_name.find(target); found != table.by_name.end()) {
      return {.execute = found->second};
    }
  }
  return host.FindHandler(target);
}

}  // namespace tenon
