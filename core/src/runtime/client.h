#ifndef TENON_RUNTIME_CLIENT_H_
#define TENON_RUNTIME_CLIENT_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cache/executable_cache.h"
#include "runtime/device.h"
#include "runtime/host.h"

namespace tenon {

// One backend's devices, and the programs compiled for them. Thread-safe.
class Client {
 public:
  // `wanted_devices` is 0 to leave the count to the driver.
  Client(std::string backend, const TenonDriver& driver, int wanted_devices, Host& host);

  const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }
  Host& host() const { return host_; }

  // Asks the host only on a cache miss.
  std::shared_ptr<const Executable> Compile(std::string_view code, std::string_view target);

 private:
  std::string backend_;
  Host& host_;
  std::vector<std::unique_ptr<Device>> devices_;
  ExecutableCache cache_;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_CLIENT_H_
