// Reads any bytes as a saved executable and as a cache entry.
#include "cache/saved.h"

#include <cstdlib>

#include "base/digest.h"
#include "base/error.h"
#include "cache/envelope.h"

namespace tenon {
namespace {

void Read(std::string_view bytes) {
  try {
    if (bytes.starts_with(kCacheEntryMagic)) {
      if (Seal(kCacheEntryMagic, Unseal(kCacheEntryMagic, bytes)) != bytes) std::abort();
    } else {
      const SavedExecutable saved = ReadSaved(bytes);
      if (ReadSaved(WriteSaved(saved)) != saved) std::abort();
    }
  } catch (const Error&) {
    return;
  }
}

}  // namespace
}  // namespace tenon

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string bytes(reinterpret_cast<const char*>(data), size);
  tenon::Read(bytes);
  // No mutation would guess the checksum, so mend it to reach what lies behind.
  constexpr size_t kChecksum = 12;
  constexpr size_t kFields = 76;
  if (size < kFields) return 0;
  bytes.replace(kChecksum, kFields - kChecksum, tenon::Digest(bytes.substr(kFields)));
  tenon::Read(bytes);
  return 0;
}
