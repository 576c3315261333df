#ifndef TENON_CACHE_DISK_CACHE_H_
#define TENON_CACHE_DISK_CACHE_H_

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tenon {

struct DiskCacheSettings {
  bool enabled = true;
  std::string folder;
  uint64_t capacity = uint64_t{1} << 30U;
  std::string problem;  // with a setting, which turns the cache off

  // From the variables in `docs/settings.md`.
  static DiskCacheSettings FromEnvironment();
};

// Byte strings in a folder that many processes share, with no locks. An entry appears by a rename,
// and is trusted only with its checksum. Keys are digests. Thread-safe.
//
// Trouble with the disk makes `Find` miss and `Store` do nothing, with one warning in all.
class DiskCache {
 public:
  explicit DiskCache(DiskCacheSettings settings);
  // The process's own. The first call reads the settings.
  static DiskCache& Shared();

  const DiskCacheSettings& settings() const { return settings_; }
  std::optional<std::string> Find(std::string_view key);
  void Store(std::string_view key, std::string_view value);

  // These two throw if the folder is not safe to use.
  struct Usage {
    uint64_t entries = 0;
    uint64_t bytes = 0;
  };
  Usage Measure() const;
  void Clear() const;

 private:
  void Write(std::string_view key, std::string_view value) const;
  void Warn(std::string_view problem);

  DiskCacheSettings settings_;
  std::atomic<bool> warned_ = false;
};

}  // namespace tenon

#endif  // TENON_CACHE_DISK_CACHE_H_
