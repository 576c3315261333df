#ifndef TENON_PJRT_API_H_
#define TENON_PJRT_API_H_

#include <array>
#include <cstdint>

#include "pjrt_c_api.h"
#include "runtime/host.h"

namespace tenon::pjrt {

// What every client in the process shares.
struct Environment {
  Host* host = nullptr;
  // The newest StableHLO that the compiler reads. Clients write nothing newer.
  std::array<int64_t, 3> stablehlo_version{};
};

// One table serves every backend. A client's options choose its own:
//   backend         string  the name that the host's compiler is given
//   driver_library  string  the path of the driver
//   platform_name   string  what the client reports; by default `tenon_BACKEND`
//   device_count    int64   how many devices to ask the driver for
// The first call fixes the environment.
const PJRT_Api* GetApi(const Environment& environment);

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_API_H_
