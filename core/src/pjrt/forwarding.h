// A table that hands every call to another PJRT library, but first rewrites what is compiled.
#ifndef TENON_PJRT_FORWARDING_H_
#define TENON_PJRT_FORWARDING_H_

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "pjrt_c_api.h"

namespace tenon::pjrt {

// Gives nothing for a program that is to stay as it is. Only the library can make an error that its
// client can read, so if this throws, the program stays as it is too.
using Rewriter =
    std::function<std::optional<std::string>(std::string_view code, std::string_view device_kind)>;

// The library stays loaded.
const PJRT_Api& LoadPjrtLibrary(const std::string& path);

// `version` becomes the first line of the platform's version. The table lasts as long as the
// process.
const PJRT_Api* Forward(const PJRT_Api& library, std::string version, Rewriter rewrite);

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_FORWARDING_H_
