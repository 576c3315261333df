// Kernels that take values as well as pointers. jax_tenon_rocm/arguments.py gives the format.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tenon::rocm {

struct ArgumentLayout {
  struct Pointer {
    uint32_t offset;
    uint32_t argument;
  };

  // The kernel's argument segment, with a launch's pointers written into it.
  [[nodiscard]] std::string Fill(std::span<void* const> arguments) const;

  std::string bytes;
  std::vector<Pointer> pointers;
};

struct WrappedKernel {
  std::string symbol;
  std::string name_in_code;
  ArgumentLayout layout;
  std::string_view code;
};

// Gives nothing for a plain code object, and throws if the wrapper is damaged.
std::optional<WrappedKernel> Unwrap(std::string_view object);

}  // namespace tenon::rocm
