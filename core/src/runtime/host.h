#ifndef TENON_RUNTIME_HOST_H_
#define TENON_RUNTIME_HOST_H_

#include <string>
#include <string_view>

#include "runtime/ffi_host.h"

namespace tenon {

// What the core asks of the process around it. Nothing else in the core knows about Python.
// Any thread may call, with no lock held. Failures throw `Error`.
class Host {
 public:
  virtual ~Host() = default;

  // Turns StableHLO into an encoded program.
  virtual std::string Compile(std::string_view backend, std::string_view code,
                              std::string_view target) = 0;
  virtual ffi::Handler FindHandler(std::string_view name) = 0;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_HOST_H_
