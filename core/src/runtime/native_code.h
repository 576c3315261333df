// For drivers that compile as they load: keeps what they made on disk, beside the executables.
#ifndef TENON_RUNTIME_NATIVE_CODE_H_
#define TENON_RUNTIME_NATIVE_CODE_H_

#include <span>
#include <string_view>

#include "runtime/driver_device.h"

namespace tenon {

// Loads the native form of the objects if the device's disk cache has one that the driver accepts.
// Otherwise loads the objects themselves, and stores their native form.
TenonModule* LoadModule(const DriverDevice& device, std::span<const std::string_view> objects);

}  // namespace tenon

#endif  // TENON_RUNTIME_NATIVE_CODE_H_
