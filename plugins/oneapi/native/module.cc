#include "module.h"

#include <string>

#include "error.h"
#include "onednn_object.h"
#include "spirv_object.h"

namespace tenon::oneapi {
namespace {

// An object's first bytes tell its kind.
std::unique_ptr<CodeObject> LoadObject(Device& device, std::string_view bytes) {
  if (bytes.starts_with(kSpirvMagic)) return LoadSpirv(device, bytes);
  if (bytes.starts_with(kNativeMagic)) return LoadNative(device, bytes);
  if (bytes.starts_with(onednn::kMagic)) return onednn::Load(device, bytes);
  Reject("A code object is neither SPIR-V nor of any other kind that the oneAPI driver loads.");
}

}  // namespace

Module::Module(Device& device, std::span<const TenonBytes> objects) {
  for (const TenonBytes& object : objects) {
    objects_.push_back(LoadObject(device, {static_cast<const char*>(object.data), object.size}));
  }
}

Kernel& Module::Find(std::string_view name) const {
  for (const auto& object : objects_) {
    if (Kernel* kernel = object->Find(name)) return *kernel;
  }
  Reject("The module has no kernel named " + std::string(name) + ".");
}

}  // namespace tenon::oneapi
