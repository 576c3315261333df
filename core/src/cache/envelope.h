// A checksummed list of byte strings: the outside of saved executables and of cache entries.
#ifndef TENON_CACHE_ENVELOPE_H_
#define TENON_CACHE_ENVELOPE_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tenon {

inline constexpr std::string_view kSavedMagic = "TENONEXE";
inline constexpr std::string_view kCacheEntryMagic = "TENONENT";

std::string Seal(std::string_view magic, std::span<const std::string_view> fields);
// Gives views into `bytes`, or throws.
std::vector<std::string_view> Unseal(std::string_view magic, std::string_view bytes);

}  // namespace tenon

#endif  // TENON_CACHE_ENVELOPE_H_
