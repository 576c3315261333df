#include "gpus.h"

#include <cstring>

#include "hip.h"
#include "installations.h"
#include "tenon/guard.h"

namespace tenon::rocm {
namespace {

template <size_t kSize>
std::string TextOf(const char (&field)[kSize]) {
  return {field, strnlen(field, kSize)};
}

std::vector<Gpu> FindGpus() {
  int count = 0;
  // With no GPU, hipInit gives a vaguer error than this does.
  hip::Api().GetDeviceCount(&count);
  if (count == 0) hip::Check(hip::Result::kNoDevice, hip::Api().GetDeviceCount.name);
  hip::Api().Init(0);
  std::vector<Gpu> gpus;
  std::string others;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    hip::Properties properties{};
    hip::Api().GetDevicePropertiesR0600(&properties, ordinal);
    const std::string architecture = TextOf(properties.architecture);
    const std::string chip = architecture.substr(0, architecture.find(':'));
    if (chip != "gfx942" && chip != "gfx950") {
      others += (others.empty() ? "" : ", ") + chip;
      continue;
    }
    const std::string name = TextOf(properties.name);
    gpus.push_back({.ordinal = ordinal,
                    .name = name.empty() ? "AMD " + chip : name,
                    .chip = chip,
                    .target = "chip=" + chip +
                              ";units=" + std::to_string(properties.compute_units) +
                              ";shared=" + std::to_string(properties.shared_bytes),
                    .memory_bytes = properties.memory_bytes});
  }
  if (gpus.empty()) {
    throw driver::Error(
        TENON_UNAVAILABLE,
        "Tenon compiles for gfx942 (MI300) and gfx950 (MI350), but HIP finds only " + others + ".");
  }
  return gpus;
}

}  // namespace

const std::vector<Gpu>& Gpus() {
  static const std::vector<Gpu> gpus = FindGpus();
  return gpus;
}

std::vector<std::string> LibraryFolders() {
  return FoldersBuiltOn(reinterpret_cast<const void*>(hip::Api().Init.unchecked), Gpus()[0].chip);
}

}  // namespace tenon::rocm
