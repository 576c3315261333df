// The GPUs that Tenon can compile for.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tenon::rocm {

struct Gpu {
  int ordinal;  // HIP's, which also counts other chips
  std::string name;
  std::string chip;  // such as gfx942
  std::string target;
  uint64_t memory_bytes;
};

// Throws if there is none.
const std::vector<Gpu>& Gpus();

// Where to look for a library such as RCCL that suits these GPUs and the HIP in use, in order.
std::vector<std::string> LibraryFolders();

}  // namespace tenon::rocm
