// Optional help for drivers in C++: they throw, and the table's functions return a status.
#pragma once

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

#include "tenon/driver.h"

namespace tenon::driver {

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

// Hidden, or all the drivers of a process could share one.
[[gnu::visibility("hidden")]] inline thread_local std::string last_error;

inline const char* LastError() { return last_error.c_str(); }

// Runs `body`, and turns what it throws into a status and a message.
template <typename Body>
TenonStatus Guard(Body body) noexcept {
  try {
    try {
      body();
      return TENON_OK;
    } catch (const Error& error) {
      last_error = error.what();
      return error.status();
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      last_error = error.what();
      return TENON_INTERNAL;
    }
  } catch (const std::bad_alloc&) {
    last_error = "Out of memory";  // short enough to need none
    return TENON_RESOURCE_EXHAUSTED;
  }
}

// Fills in only as much of `info` as the core knows of.
inline TenonStatus Describe(TenonDeviceInfo known, TenonDeviceInfo* info) {
  known.struct_size = info->struct_size;
  std::memcpy(info, &known, std::min(sizeof(known), info->struct_size));
  return TENON_OK;
}

}  // namespace tenon::driver
