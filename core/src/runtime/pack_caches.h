// Memory in which kernels keep the packed form of arguments that come back unchanged.
#ifndef TENON_RUNTIME_PACK_CACHES_H_
#define TENON_RUNTIME_PACK_CACHES_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "cache/program.h"
#include "runtime/driver_device.h"

namespace tenon {

// Those of one device, whose memory is the host's. Thread-safe.
class PackCaches {
 public:
  // Filling new memory costs what a few runs gain, so the arguments must first have come back.
  static constexpr int kRunsToWait = 2;
  // All the devices together keep at most this much, and at most this share of one's memory.
  static constexpr size_t kMaxBytes = size_t{1} << 30U;
  static constexpr size_t kMemoryShare = 16;

  explicit PackCaches(std::shared_ptr<DriverDevice> device) : device_(std::move(device)) {}

  // The memory for one run, or null. `versions` has a `Storage::Version` for each of the sources.
  std::shared_ptr<Storage> Find(const void* owner, const PackCache& cache,
                                std::span<const uint64_t> versions);
  void Forget(const void* owner);
  // Frees what has not been used since the epoch `keep_from`.
  void Trim(uint64_t epoch, uint64_t keep_from);
  void Clear();

 private:
  struct Entry {
    std::vector<uint64_t> versions;
    int returns = 0;
    uint64_t last_used = 0;
    std::shared_ptr<Storage> memory;
  };

  std::shared_ptr<Storage> Allocate(size_t size) const;

  std::shared_ptr<DriverDevice> device_;
  std::mutex mutex_;
  std::map<const void*, std::map<const PackCache*, Entry>> entries_;
  uint64_t epoch_ = 0;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_PACK_CACHES_H_
