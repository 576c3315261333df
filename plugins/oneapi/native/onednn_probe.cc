// What the compiler asks about oneDNN, through onednn_probe.py. Each function writes its answer or
// the cause of its failure to `text`.
#include <algorithm>
#include <cstdio>

#include "onednn.h"
#include "tenon/guard.h"

namespace tenon::oneapi::onednn {
namespace {

template <typename Question>
TenonStatus Answer(char* text, size_t capacity, Question question) noexcept {
  try {
    std::snprintf(text, capacity, "%s", question().c_str());
    return TENON_OK;
  } catch (const std::exception& error) {
    std::snprintf(text, capacity, "%s", error.what());
    const auto* known = dynamic_cast<const driver::Error*>(&error);
    return known != nullptr ? known->status() : TENON_INTERNAL;
  }
}

// One that is already in use, since the others may belong to other processes of a job.
const Gpu& GpuWith(std::string_view target) {
  for (const Gpu& gpu : Gpus()) {
    if (gpu.target == target && WasOpened(gpu)) return gpu;
  }
  const auto found = std::ranges::find(Gpus(), target, &Gpu::target);
  if (found == Gpus().end()) driver::Reject("this machine has no GPU with the program's target");
  return *found;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] TenonStatus TenonOneDnnVersion(char* text,
                                                                         size_t capacity) {
  return Answer(text, capacity, [] { return GetApi().description; });
}

// The answer is the name of the kernel.
extern "C" [[gnu::visibility("default")]] TenonStatus TenonOneDnnPlan(const char* target,
                                                                      const char* descriptor,
                                                                      size_t size,
                                                                      uint64_t* scratch_bytes,
                                                                      char* text, size_t capacity) {
  return Answer(text, capacity, [&] {
    const Descriptor wanted = ParseDescriptor({descriptor, size});
    const Device device(GpuWith(target));
    const auto engine = CreateEngine(device);
    const Plan plan(engine.get(), wanted);
    *scratch_bytes = plan.scratch_bytes();
    return plan.kernel_name();
  });
}

}  // namespace tenon::oneapi::onednn
