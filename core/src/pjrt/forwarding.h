// A table that hands every call to another PJRT library, but first rewrites what is compiled.
#ifndef TENON_PJRT_FORWARDING_H_
#define TENON_PJRT_FORWARDING_H_

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "pjrt_c_api.h"

namespace tenon::pjrt {

// Only the library can make an error that its client can read, so what these throw is ignored.
struct Rewriter {
  // Gives nothing for a program that is to stay as it is, and an empty one to fail the compile.
  std::function<std::optional<std::string>(std::string_view code, std::string_view device_kind)>
      rewrite;
  // Hears why the library refused a rewritten program, if it then took the original.
  std::function<void(std::string_view cause)> report_refusal;
};

// The library stays loaded.
const PJRT_Api& LoadPjrtLibrary(const std::string& path);

// `version` becomes the first line of the platform's version. The table lasts as long as the
// process.
const PJRT_Api* Forward(const PJRT_Api& library, std::string version, Rewriter rewriter);

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_FORWARDING_H_
