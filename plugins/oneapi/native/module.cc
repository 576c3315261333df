#include "module.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <string>
#include <thread>

#include "onednn_object.h"
#include "spirv_object.h"
#include "tenon/guard.h"

namespace tenon::oneapi {
namespace {

// An object's first bytes tell its kind.
std::unique_ptr<CodeObject> LoadObject(Device& device, std::string_view bytes) {
  if (bytes.starts_with(kSpirvMagic)) return LoadSpirv(device, bytes);
  if (bytes.starts_with(kNativeMagic)) return LoadNative(device, bytes);
  if (bytes.starts_with(onednn::kMagic)) return onednn::Load(device, bytes);
  driver::Reject(
      "A code object is neither SPIR-V nor of any other kind that the oneAPI driver loads.");
}

}  // namespace

// The GPU's compiler takes one thread for an object, so several objects are built at once.
Module::Module(Device& device, std::span<const TenonBytes> objects) : objects_(objects.size()) {
  std::atomic<size_t> next = 0;
  const auto load_some = [&] {
    for (size_t i = next++; i < objects.size(); i = next++) {
      objects_[i] =
          LoadObject(device, {static_cast<const char*>(objects[i].data), objects[i].size});
    }
  };
  const size_t threads = std::min<size_t>(objects.size(), std::thread::hardware_concurrency());
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < threads; ++i) helpers.push_back(std::async(load_some));
  load_some();
  for (std::future<void>& helper : helpers) helper.get();
}

Kernel& Module::Find(std::string_view name) const {
  for (const auto& object : objects_) {
    if (Kernel* kernel = object->Find(name)) return *kernel;
  }
  driver::Reject("The module has no kernel named " + std::string(name) + ".");
}

}  // namespace tenon::oneapi
