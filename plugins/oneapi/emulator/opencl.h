// Builds programs with Intel's OpenCL runtime for CPUs.
#pragma once

#include <CL/cl.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace standin {

struct Program {
  Program() = default;
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  [[nodiscard]] std::string Binary() const;

  bool is_optimised = true;
  cl_program handle = nullptr;  // null if the build failed
  std::string log;
  std::vector<std::string> kernel_names;
};

// Without optimisation a build takes a fifth of the time, but each sub-group then has one
// work-item. So a module that could tell is always optimised.
std::shared_ptr<const Program> BuildSpirv(std::string_view spirv, bool optimise);
std::shared_ptr<const Program> LoadBinary(std::string_view binary);

cl_device_id OpenClDevice();
cl_command_queue OpenClQueue();

}  // namespace standin
