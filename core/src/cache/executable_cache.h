#ifndef TENON_CACHE_EXECUTABLE_CACHE_H_
#define TENON_CACHE_EXECUTABLE_CACHE_H_

#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "cache/executable.h"

namespace tenon {

// Keeps the executables used most recently, up to a number of bytes. Thread-safe.
class ExecutableCache {
 public:
  explicit ExecutableCache(size_t capacity_bytes) : capacity_(capacity_bytes) {}

  // Null on a miss.
  std::shared_ptr<const Executable> Find(std::string_view key);
  void Insert(const std::shared_ptr<const Executable>& executable);

  // What an executable counts for against the capacity.
  static size_t Weight(const Executable& executable);

 private:
  using Entries = std::list<std::shared_ptr<const Executable>>;

  std::mutex mutex_;
  size_t capacity_;
  size_t used_ = 0;
  Entries newest_first_;
  std::unordered_map<std::string_view, Entries::iterator> by_key_;
};

}  // namespace tenon

#endif  // TENON_CACHE_EXECUTABLE_CACHE_H_
