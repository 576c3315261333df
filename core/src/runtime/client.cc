#include "runtime/client.h"

#include "base/error.h"

namespace tenon {

Client::Client(const std::string& backend, const TenonDriver& driver, int wanted_devices,
               Host& host, DiskCache* disk)
    : host_(host), compiler_(backend, host, disk) {
  const int count = CountDevices(driver, wanted_devices);
  if (count <= 0) Fail(Code::kUnavailable, "The ", backend, " driver found no device.");
  for (int i = 0; i < count; ++i) devices_.push_back(std::make_unique<Device>(driver, i, disk));
}

}  // namespace tenon
