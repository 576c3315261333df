#ifndef TENON_RUNTIME_COMPILER_H_
#define TENON_RUNTIME_COMPILER_H_

#include <memory>
#include <string>
#include <string_view>

#include "cache/disk_cache.h"
#include "cache/executable_cache.h"
#include "cache/saved.h"
#include "runtime/host.h"

namespace tenon {

// One backend's executables: from memory, else from disk, else from the host. Thread-safe.
class Compiler {
 public:
  // `disk` may be null.
  Compiler(std::string backend, Host& host, DiskCache* disk);

  std::shared_ptr<const Executable> Compile(std::string_view source, std::string_view target);
  // Uses the saved program only if this compiler made it for this target.
  std::shared_ptr<const Executable> Restore(const SavedExecutable& saved, std::string_view target);

 private:
  std::string KeyOf(std::string_view source, std::string_view target) const;
  std::shared_ptr<const Executable> Adopt(const std::string& key, std::string_view program,
                                          std::string_view source, std::string_view target,
                                          bool temporary = false);

  std::string backend_;
  Host& host_;
  std::string version_;
  DiskCache* disk_;
  ExecutableCache memory_;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_COMPILER_H_
