#include "cache/saved.h"

#include <array>

#include "base/error.h"
#include "cache/envelope.h"

namespace tenon {

std::string WriteSaved(const SavedExecutable& saved) {
  return Seal(kSavedMagic, std::array{saved.source, saved.compile_options, saved.backend,
                                      saved.compiler_version, saved.target, saved.program});
}

SavedExecutable ReadSaved(std::string_view bytes) {
  const std::vector<std::string_view> fields = Unseal(kSavedMagic, bytes);
  // A later Tenon may add fields. Its compiler differs, so its program is never used.
  if (fields.size() < 6) Fail(Code::kInvalidArgument, "The saved executable lacks fields.");
  return {fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]};
}

}  // namespace tenon
