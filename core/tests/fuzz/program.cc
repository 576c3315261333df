// Reads any bytes as a program. One that is accepted must also get a sound plan, and print.
#include <cstdlib>

#include "base/error.h"
#include "cache/executable.h"
#include "pjrt/messages.h"

namespace tenon {
namespace {

void CheckPlan(const Executable& executable) {
  const Plan& plan = executable.plan;
  if (plan.arena_bytes < plan.peak_live_bytes) std::abort();
  for (size_t slot = 0; slot < plan.places.size(); ++slot) {
    const Place& place = plan.places[slot];
    if (!place.is_temporary) continue;
    if (place.offset + executable.program.slots[slot].size > plan.arena_bytes) std::abort();
    if (place.first_step > place.last_step) std::abort();
    if (place.last_step >= executable.program.step_count) std::abort();
  }
}

}  // namespace
}  // namespace tenon

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const tenon::Executable executable("key", {reinterpret_cast<const char*>(data), size});
    tenon::CheckPlan(executable);
    tenon::MeasureMemory(executable);
    tenon::EstimateCost(executable.program);
    tenon::DescribeMemoryNeeds(executable);
    tenon::pjrt::EncodeHloView(executable);
  } catch (const tenon::Error&) {
    return 0;
  }
  return 0;
}
