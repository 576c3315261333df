// Finds the GPUs, and asks Level Zero what they are.
#pragma once

#include <string>
#include <vector>

#include "level_zero_abi.h"

namespace tenon::oneapi {

struct Gpu {
  ze::Driver driver;
  ze::Device handle;
  std::string name;
  std::string target;
  std::string compiler;  // differs between drivers whose native binaries may differ
  bool is_integrated;
  uint64_t memory_bytes;
  uint64_t max_allocation;  // unless the limit is relaxed
  uint32_t local_memory;
  uint32_t compute_queue_group;
};

// The discrete Intel GPUs, or the integrated ones if there is no other. If there are none at all,
// it throws an Error that says what is missing.
const std::vector<Gpu>& Gpus();

}  // namespace tenon::oneapi
