#ifndef TENON_CACHE_EXECUTABLE_H_
#define TENON_CACHE_EXECUTABLE_H_

#include <string>
#include <string_view>

#include "cache/program.h"
#include "memory/planner.h"

namespace tenon {

// All that a program is made from.
struct Recipe {
  std::string source;  // StableHLO
  std::string backend;
  std::string compiler_version;
  std::string target;
};

// A program and its memory plan. It never changes and belongs to no device.
struct Executable {
  Executable(std::string cache_key, std::string_view encoded_program, Recipe made_from = {});

  std::string key;
  Recipe recipe;
  Program program;
  Plan plan;
};

struct MemoryUse {
  size_t code = 0;  // objects and constants
  size_t arguments = 0;
  size_t outputs = 0;
  size_t aliased = 0;  // counted under both arguments and outputs
  size_t arena = 0;
};
MemoryUse MeasureMemory(const Executable& executable);

struct Cost {
  double flops = 0;
  double bytes_accessed = 0;
};
// A `While` counts as one iteration, and a `Branch` as its dearest branch.
Cost EstimateCost(const Program& program);

// What a run allocates, and the largest buffers with the ops that make them.
std::string DescribeMemoryNeeds(const Executable& executable);

// The plan and the steps, one to a line. It is in braces, which HLO's printer leaves as they are.
std::string Describe(const Executable& executable);

}  // namespace tenon

#endif  // TENON_CACHE_EXECUTABLE_H_
