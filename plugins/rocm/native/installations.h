// Where ROCm's libraries may be. Neither its system packages nor its wheels put them on the library
// path. A folder has a final slash, and an empty one stands for the library path.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "tenon/loader.h"

namespace tenon::rocm {
namespace installations {

using Path = std::filesystem::path;

// A release may add a suffix to either name, and the second may name a family of chips.
constexpr std::string_view kCorePackage = "_rocm_sdk_core";
constexpr std::string_view kLibrariesPackage = "_rocm_sdk_libraries";

// The folder of the loaded library that holds `address`.
inline Path FolderHolding(const void* address) {
  Dl_info info{};
  std::error_code ignored;
  if (dladdr(address, &info) == 0) return {};
  return std::filesystem::absolute(info.dli_fname, ignored).lexically_normal().parent_path();
}

// Sorted, and empty if the folder cannot be read.
inline std::vector<Path> EntriesStartingWith(const Path& folder, std::string_view prefix) {
  std::vector<Path> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().string().starts_with(prefix)) found.push_back(entry->path());
  }
  std::ranges::sort(found);
  return found;
}

// Those of the Python environment that has this driver.
inline std::vector<Path> SitePackages() {
  static constexpr char kInThisLibrary = 0;
  const Path own = FolderHolding(&kInThisLibrary);
  if (own.filename() == "jax_tenon_rocm") return {own.parent_path()};
  // `tenon library` copies the driver out of its package, beside a file that names the interpreter.
  constexpr std::string_view kKey = "python=";
  std::vector<Path> folders;
  std::ifstream settings(own / "libtenon_rocm_pjrt.so.conf");
  for (std::string line; std::getline(settings, line);) {
    if (!line.starts_with(kKey)) continue;
    const Path prefix = Path(line.substr(kKey.size())).parent_path().parent_path();
    for (const Path& version : EntriesStartingWith(prefix / "lib", "python3")) {
      folders.push_back(version / "site-packages");
    }
  }
  return folders;
}

inline std::string LibrariesOf(const Path& root) { return (root / "lib/").string(); }

inline std::string SystemLibraries() {
  const std::string root = driver::Setting("ROCM_PATH");
  return LibrariesOf(root.empty() ? "/opt/rocm" : root);
}

}  // namespace installations

// In order: the library path, ROCM_PATH, pip's ROCm, and /opt/rocm unless ROCM_PATH is set.
inline std::vector<std::string> HipFolders() {
  using namespace installations;
  std::vector<std::string> folders{""};
  for (const Path& site : SitePackages()) {
    for (const Path& core : EntriesStartingWith(site, kCorePackage)) {
      folders.push_back(LibrariesOf(core));
    }
  }
  const bool is_chosen = !driver::Setting("ROCM_PATH").empty();
  folders.insert(is_chosen ? folders.begin() + 1 : folders.end(), SystemLibraries());
  return folders;
}

// For a library that is built on HIP, such as RCCL, given an address in the HIP that was loaded.
// Such a library needs the HIP of its own release, so pip's goes with pip's.
inline std::vector<std::string> FoldersBuiltOn(const void* in_hip, std::string_view chip) {
  using namespace installations;
  const Path root = FolderHolding(in_hip).parent_path();
  if (!root.filename().string().starts_with(kCorePackage)) return {"", SystemLibraries()};
  const std::string_view family = chip.substr(0, chip.size() - 1);  // gfx942 is in gfx94X
  std::vector<std::string> folders;
  for (const Path& package : EntriesStartingWith(root.parent_path(), kLibrariesPackage)) {
    const std::string name = package.filename().string();
    if (name.find("gfx") == std::string::npos || name.find(family) != std::string::npos) {
      folders.push_back(LibrariesOf(package));
    }
  }
  folders.emplace_back();
  return folders;
}

}  // namespace tenon::rocm
