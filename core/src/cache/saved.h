// What `PJRT_Executable_Serialize` writes. See `docs/executable-format.md`.
#ifndef TENON_CACHE_SAVED_H_
#define TENON_CACHE_SAVED_H_

#include <string>
#include <string_view>

namespace tenon {

struct SavedExecutable {
  std::string_view source;  // StableHLO, from which the program can be made again
  std::string_view compile_options;
  std::string_view backend;
  std::string_view compiler_version;
  std::string_view target;
  std::string_view program;

  bool operator==(const SavedExecutable&) const = default;
};

std::string WriteSaved(const SavedExecutable& saved);
// Gives views into `bytes`, or throws. It does not look inside the program.
SavedExecutable ReadSaved(std::string_view bytes);

}  // namespace tenon

#endif  // TENON_CACHE_SAVED_H_
