// A kernel that is one matmul, whose descriptor says where each of its tiles starts.
#include <algorithm>
#include <array>

#include "matmul_kernels.h"

namespace tenon::cpu::matmul {

void RunTask(void* const* arguments, int64_t task, int64_t worker, const Maps& maps,
             const Types& types) {
  const auto& descriptor = *static_cast<const Descriptor*>(arguments[0]);
  const auto* arrays = reinterpret_cast<const int64_t*>(&descriptor + 1);
  const int64_t terms = descriptor.terms, words = terms + 2, *offsets = arrays + terms;
  const auto* plan = reinterpret_cast<const Plan*>(offsets + descriptor.tiles * words);
  Call call{plan, maps, nullptr, nullptr, 0, {}};
  const int64_t argument = descriptor.cache_argument;
  auto* const cache = argument != 0 ? static_cast<uint8_t*>(arguments[argument]) : nullptr;
  if (descriptor.scratch_bytes > 0) {
    call.scratch = static_cast<std::byte*>(arguments[descriptor.scratch_argument]) +
                   worker * descriptor.scratch_bytes;
    call.panels = call.scratch + descriptor.panels_at;
  }
  const int64_t first = task * descriptor.tiles / descriptor.tasks;
  for (int64_t tile = first; tile < (task + 1) * descriptor.tiles / descriptor.tasks; ++tile) {
    const int64_t* own = offsets + tile * words;
    std::array<int64_t, size_t{3} * kMaxTerms> starts;
    for (int64_t t = 0; t < terms; ++t) {
      starts[t] = own[t] + (arrays[t] != 0 ? reinterpret_cast<int64_t>(arguments[arrays[t]]) : 0);
    }
    const int64_t *rhs = own + plan->rhs.first, *end = own + plan->result.first;
    const bool is_same = tile > first && std::equal(rhs, end, rhs - words);
    call.kept = {cache, own[terms], own[terms + 1]};
    call.has_panels = is_same ? plan->keeps_rhs : 0;
    Multiply(call, starts.data(), types);
  }
}

}  // namespace tenon::cpu::matmul
