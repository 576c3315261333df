#include "runtime/native_code.h"

#include <memory>
#include <string>
#include <vector>

#include "base/digest.h"
#include "base/error.h"
#include "cache/disk_cache.h"
#include "cache/envelope.h"
#include "runtime/driver_table.h"

namespace tenon {
namespace {

using Objects = std::span<const std::string_view>;

// An entry has a field for each object, which is empty if that has no native form.
constexpr std::string_view kNativeCodeMagic = "TENONNAT";

bool ExportsNativeCode(const TenonDriver& driver) {
  return Offers(driver, &TenonDriver::device_compiler) &&
         Offers(driver, &TenonDriver::module_export);
}

std::string NativeKeyOf(const DriverDevice& device, Objects objects) {
  std::string parts = Concat(kNativeCodeMagic, Digest(device.info().target),
                             Digest(device.driver().device_compiler(device.handle())));
  for (const std::string_view object : objects) parts += Digest(object);
  return Digest(parts);
}

TenonModule* LoadObjects(const DriverDevice& device, Objects objects) {
  std::vector<TenonBytes> list;
  for (const std::string_view object : objects) list.push_back({object.data(), object.size()});
  TenonModule* module = nullptr;
  device.Check(device.driver().module_load(device.handle(), list.data(), list.size(), &module));
  return module;
}

// Null if the entry is damaged or the driver rejects it.
TenonModule* LoadEntry(const DriverDevice& device, std::string_view entry, Objects objects) {
  try {
    std::vector<std::string_view> natives = Unseal(kNativeCodeMagic, entry);
    if (natives.size() != objects.size()) return nullptr;
    for (size_t i = 0; i < natives.size(); ++i) {
      if (natives[i].empty()) natives[i] = objects[i];
    }
    return LoadObjects(device, natives);
  } catch (const Error&) {
    return nullptr;
  }
}

// A driver that fails to export costs only the entry.
void StoreEntry(const DriverDevice& device, const std::string& key, TenonModule* module,
                size_t object_count) {
  std::vector<std::string> natives;
  for (size_t i = 0; i < object_count; ++i) {
    TenonBytes native{};
    if (device.driver().module_export(module, i, &native) != TENON_OK) return;
    natives.emplace_back(std::string_view(static_cast<const char*>(native.data), native.size));
  }
  const std::vector<std::string_view> fields(natives.begin(), natives.end());
  device.disk()->Store(key, Seal(kNativeCodeMagic, fields));
}

}  // namespace

TenonModule* LoadModule(const DriverDevice& device, Objects objects) {
  DiskCache* disk = device.disk();
  if (disk == nullptr || !disk->settings().enabled || !ExportsNativeCode(device.driver())) {
    return LoadObjects(device, objects);
  }
  const std::string key = NativeKeyOf(device, objects);
  if (const auto entry = disk->Find(key)) {
    if (TenonModule* module = LoadEntry(device, *entry, objects)) return module;
  }
  std::unique_ptr<TenonModule, void (*)(TenonModule*)> module(LoadObjects(device, objects),
                                                              device.driver().module_unload);
  StoreEntry(device, key, module.get(), objects.size());
  return module.release();
}

}  // namespace tenon
