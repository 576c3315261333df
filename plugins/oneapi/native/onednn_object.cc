#include "onednn_object.h"

#include <map>
#include <mutex>

#include "onednn.h"
#include "tenon/guard.h"

namespace tenon::oneapi::onednn {
namespace {

// oneDNN's cache would keep kernels beyond the end of their context. Resizing empties it.
void DestroyWithCachedKernels(dnnl_engine* engine) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Api& api = GetApi();
  int capacity = 0;
  if (api.get_primitive_cache_capacity(&capacity) == Status::kSuccess) {
    api.set_primitive_cache_capacity(0);
    api.set_primitive_cache_capacity(capacity);
  }
  api.engine_destroy(engine);
}

// A device has one for as long as it has primitives.
std::shared_ptr<dnnl_engine> EngineOf(const Device& device) {
  static std::mutex mutex;
  static auto* const engines = new std::map<const Device*, std::weak_ptr<dnnl_engine>>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<dnnl_engine> engine = (*engines)[&device].lock();
  if (engine == nullptr) {
    engine.reset(CreateEngine(device).release(), DestroyWithCachedKernels);
    (*engines)[&device] = engine;
  }
  return engine;
}

class Object final : public CodeObject, Kernel {
 public:
  Object(const Device& device, const Descriptor& descriptor)
      : symbol_(descriptor.symbol),
        engine_(EngineOf(device)),
        primitive_(engine_.get(), descriptor) {}

  Kernel* Find(std::string_view name) override { return name == symbol_ ? this : nullptr; }

  void Launch(Stream& stream, const TenonLaunch& launch) override {
    primitive_.Append(stream, {launch.arguments, launch.argument_count});
  }

 private:
  std::string symbol_;
  std::shared_ptr<dnnl_engine> engine_;
  Primitive primitive_;
};

}  // namespace

std::unique_ptr<CodeObject> Load(Device& device, std::string_view bytes) {
  const Descriptor descriptor = ParseDescriptor(bytes);
  try {
    GetApi();
  } catch (const driver::Error& error) {
    throw driver::Error(TENON_UNIMPLEMENTED,
                        std::string("This program was compiled to use oneDNN, but ") +
                            error.what() + ". Compile it again.");
  }
  return std::make_unique<Object>(device, descriptor);
}

}  // namespace tenon::oneapi::onednn
