#include "device.h"

namespace tenon::oneapi {
namespace {

constexpr ze::ContextDesc kContextDesc{};

}  // namespace

Device::Device(const Gpu& gpu)
    : gpu_(gpu),
      context_(ze::Create<ze::Context>(ze::Api().ContextCreate, gpu.driver, &kContextDesc)),
      allocator_(gpu, context()),
      events_(context(), gpu.handle) {}

}  // namespace tenon::oneapi
