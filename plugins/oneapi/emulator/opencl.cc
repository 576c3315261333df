#include "opencl.h"

#include <algorithm>
#include <cstdlib>
#include <list>
#include <mutex>
#include <sstream>

#include "spirv.h"
#include "standin.h"

namespace standin {
namespace {

constexpr size_t kRememberedPrograms = 256;
constexpr const char* kMatrixSource =
#include "matrix.cl.inc"
    ;

struct Runtime {
  cl_device_id device = nullptr;
  cl_context context = nullptr;
  cl_command_queue queue = nullptr;
};

Runtime Start() {
  Runtime runtime;
  cl_platform_id platform = nullptr;
  clGetPlatformIDs(1, &platform, nullptr);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &runtime.device, nullptr);
  runtime.context = clCreateContext(nullptr, 1, &runtime.device, nullptr, nullptr, nullptr);
  runtime.queue =
      clCreateCommandQueueWithProperties(runtime.context, runtime.device, nullptr, nullptr);
  if (runtime.queue == nullptr) {
    Misuse("Intel's OpenCL runtime does not start on this CPU");
    std::abort();
  }
  return runtime;
}

const Runtime& TheRuntime() {
  static const Runtime runtime = Start();
  return runtime;
}

// Calls a query whose last parameters are a capacity, a buffer and the size needed.
template <typename Query, typename... Arguments>
std::string Text(Query query, Arguments... arguments) {
  size_t size = 0;
  if (query(arguments..., 0, nullptr, &size) != CL_SUCCESS) return {};
  std::string text(size, '\0');
  query(arguments..., size, text.data(), nullptr);
  return text.substr(0, text.find('\0'));
}

std::shared_ptr<Program> Finish(cl_program handle, cl_int status) {
  auto program = std::make_shared<Program>();
  if (status != CL_SUCCESS) {
    program->log = "OpenCL error " + std::to_string(status) + "\n";
    if (handle == nullptr) return program;
    program->log += Text(clGetProgramBuildInfo, handle, OpenClDevice(), CL_PROGRAM_BUILD_LOG);
    clReleaseProgram(handle);
    return program;
  }
  program->handle = handle;
  std::istringstream names(Text(clGetProgramInfo, handle, CL_PROGRAM_KERNEL_NAMES));
  for (std::string name; std::getline(names, name, ';');) program->kernel_names.push_back(name);
  return program;
}

cl_program CompileMatrixLibrary() {
  const char* source = kMatrixSource;
  cl_program library =
      clCreateProgramWithSource(TheRuntime().context, 1, &source, nullptr, nullptr);
  if (clCompileProgram(library, 0, nullptr, "-cl-std=CL2.0", 0, nullptr, nullptr, nullptr,
                       nullptr) != CL_SUCCESS) {
    Misuse(Text(clGetProgramBuildInfo, library, OpenClDevice(), CL_PROGRAM_BUILD_LOG));
  }
  return library;
}

std::shared_ptr<Program> Build(std::string_view spirv, bool optimise) {
  const char* options = optimise ? "-cl-fp32-correctly-rounded-divide-sqrt"
                                 : "-cl-fp32-correctly-rounded-divide-sqrt -cl-opt-disable";
  cl_int status = CL_SUCCESS;
  cl_program handle =
      clCreateProgramWithIL(TheRuntime().context, spirv.data(), spirv.size(), &status);
  if (status != CL_SUCCESS) return Finish(nullptr, status);
  if (spirv.find("_matrix_mad_k") == std::string_view::npos) {
    return Finish(handle, clBuildProgram(handle, 0, nullptr, options, nullptr, nullptr));
  }

  status = clCompileProgram(handle, 0, nullptr, options, 0, nullptr, nullptr, nullptr, nullptr);
  if (status != CL_SUCCESS) return Finish(handle, status);
  static const cl_program library = CompileMatrixLibrary();
  const cl_program parts[] = {handle, library};
  cl_program linked =
      clLinkProgram(TheRuntime().context, 0, nullptr, "", 2, parts, nullptr, nullptr, &status);
  clReleaseProgram(handle);
  return Finish(linked, status);
}

std::mutex build_mutex;

}  // namespace

Program::~Program() {
  if (handle != nullptr) clReleaseProgram(handle);
}

std::string Program::Binary() const {
  size_t size = 0;
  clGetProgramInfo(handle, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr);
  std::string binary(size, '\0');
  char* data = binary.data();
  clGetProgramInfo(handle, CL_PROGRAM_BINARIES, sizeof data, static_cast<void*>(&data), nullptr);
  return binary;
}

std::shared_ptr<const Program> BuildSpirv(std::string_view spirv, bool optimise) {
  using Entry = std::pair<std::string, std::shared_ptr<const Program>>;
  static auto& recent = *new std::list<Entry>;  // newest first, and never destroyed
  const std::scoped_lock lock(build_mutex);
  const auto found = std::ranges::find_if(recent, [&](const Entry& entry) {
    return entry.first == spirv && (entry.second->is_optimised || !optimise);
  });
  if (found != recent.end()) {
    recent.splice(recent.begin(), recent, found);
  } else {
    optimise = optimise || MayUseSubgroups(spirv);
    const std::shared_ptr<Program> program = Build(spirv, optimise);
    program->is_optimised = optimise;
    recent.emplace_front(spirv, program);
    if (recent.size() > kRememberedPrograms) recent.pop_back();
  }
  return recent.front().second;
}

std::shared_ptr<const Program> LoadBinary(std::string_view binary) {
  const std::scoped_lock lock(build_mutex);
  const Runtime& runtime = TheRuntime();
  const size_t size = binary.size();
  const auto* data = reinterpret_cast<const unsigned char*>(binary.data());
  cl_int status = CL_SUCCESS;
  cl_program handle = clCreateProgramWithBinary(runtime.context, 1, &runtime.device, &size, &data,
                                                nullptr, &status);
  if (status == CL_SUCCESS) status = clBuildProgram(handle, 0, nullptr, "", nullptr, nullptr);
  return Finish(handle, status);
}

cl_device_id OpenClDevice() { return TheRuntime().device; }
cl_command_queue OpenClQueue() { return TheRuntime().queue; }

}  // namespace standin
