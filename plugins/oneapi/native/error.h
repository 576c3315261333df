#pragma once

#include <stdexcept>
#include <string>

#include "tenon/driver.h"

namespace tenon::oneapi {

// Becomes a status and a message at the C boundary.
class Error : public std::runtime_error {
 public:
  Error(TenonStatus status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] TenonStatus status() const { return status_; }

 private:
  TenonStatus status_;
};

[[noreturn]] inline void Reject(const std::string& message) {
  throw Error(TENON_INVALID_ARGUMENT, message);
}

}  // namespace tenon::oneapi
