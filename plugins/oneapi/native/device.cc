#include "device.h"

#include <atomic>
#include <vector>

namespace tenon::oneapi {
namespace {

constexpr ze::ContextDesc kContextDesc{};

std::atomic<bool>& OpenedFlag(const Gpu& gpu) {
  static auto* const flags = new std::vector<std::atomic<bool>>(Gpus().size());
  return (*flags)[&gpu - Gpus().data()];
}

}  // namespace

Device::Device(const Gpu& gpu)
    : gpu_(gpu),
      context_(ze::Create<ze::Context>(ze::Api().ContextCreate, gpu.driver, &kContextDesc)),
      allocator_(gpu, context()),
      events_(context(), gpu.handle) {
  OpenedFlag(gpu) = true;
}

bool WasOpened(const Gpu& gpu) { return OpenedFlag(gpu); }

}  // namespace tenon::oneapi
