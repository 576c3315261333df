#ifndef TENON_BASE_DIGEST_H_
#define TENON_BASE_DIGEST_H_

#include <string>
#include <string_view>

namespace tenon {

// BLAKE2b-256 (RFC 7693), as 64 hexadecimal digits.
std::string Digest(std::string_view bytes);

}  // namespace tenon

#endif  // TENON_BASE_DIGEST_H_
