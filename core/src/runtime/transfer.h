// Moves arrays between the host and devices. Empty `strides` mean row-major.
#ifndef TENON_RUNTIME_TRANSFER_H_
#define TENON_RUNTIME_TRANSFER_H_

#include <cstdint>
#include <functional>
#include <span>

#include "runtime/buffer.h"

namespace tenon {

// How long the caller keeps host memory unchanged.
enum class HostLifetime : uint8_t { kCall, kBuffer };

struct Upload {
  Contents contents;
  EventPtr host_released;
};
Upload CopyFromHost(Device& device, const ArrayType& type, const void* data,
                    std::span<const int64_t> strides, HostLifetime lifetime);

// Set while this thread imports with `copy=False`, which PJRT does not pass on.
inline constinit thread_local bool views_must_share = false;

// Wraps device memory that belongs to someone else, or copies it if kernels cannot read it as it
// is. Unless this throws, `on_release` runs once, when the memory is no longer needed.
Contents ViewDeviceMemory(Device& device, const ArrayType& type, const void* data,
                          std::span<const int64_t> strides, std::function<void()> on_release);

EventPtr CopyToHost(const Buffer& buffer, void* to, std::span<const int64_t> strides);
EventPtr CopyBytesToHost(const Buffer& buffer, void* to, size_t offset, size_t size);
Contents CopyToDevice(const Buffer& buffer, Device& device);

}  // namespace tenon

#endif  // TENON_RUNTIME_TRANSFER_H_
