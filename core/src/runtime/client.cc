#include "runtime/client.h"

#include "base/error.h"

namespace tenon {
namespace {

std::vector<std::unique_ptr<Device>> OpenDevices(const std::string& backend,
                                                 const TenonDriver& driver, int wanted,
                                                 DiskCache* disk) {
  const int count = CountDevices(driver, wanted);
  if (count <= 0) Fail(Code::kUnavailable, "The ", backend, " driver found no device.");
  std::vector<std::unique_ptr<Device>> devices;
  devices.reserve(count);
  for (int i = 0; i < count; ++i) devices.push_back(std::make_unique<Device>(driver, i, disk));
  return devices;
}

}  // namespace

// Devices come first, so that a backend without its hardware never has its compiler hashed.
Client::Client(const std::string& backend, const TenonDriver& driver, int wanted_devices,
               Host& host, DiskCache* disk)
    : host_(host),
      devices_(OpenDevices(backend, driver, wanted_devices, disk)),
      compiler_(backend, host, disk) {}

}  // namespace tenon
