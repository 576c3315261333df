// Modules, build logs and kernels.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>

#include "chips.h"
#include "opencl.h"
#include "spirv.h"
#include "standin.h"

struct _ze_module_build_log_handle_t {
  std::string text;
};

struct _ze_module_handle_t {
  std::shared_ptr<const standin::Program> program;
  uint32_t spill_bytes;
  std::string spirv;  // kept while the program is not optimised
  // Only running work touches these three.
  uint64_t work_items = 0;
  std::shared_ptr<const standin::Program> optimised;
  std::map<std::string, std::shared_ptr<_cl_kernel>> optimised_kernels;
  std::atomic<int> kernels = 0;
};

namespace standin {

// Every argument is a device address or, if `local_bytes` is not zero, local memory.
struct Argument {
  void* address;
  size_t local_bytes;
};

}  // namespace standin

struct _ze_kernel_handle_t {
  ze_module_handle_t module;
  std::string name;
  std::shared_ptr<_cl_kernel> handle;
  std::vector<std::optional<standin::Argument>> arguments;
  std::array<size_t, 3> group{};
};

namespace standin {
namespace {

// After this many work-items, optimising a module is worth its cost.
constexpr uint64_t kHotWorkItems = 1 << 15;

// A native binary is NativeHeader(), this, the SPIR-V that the module kept, and OpenCL's binary.
struct NativeSizes {
  uint32_t spill_bytes;
  uint32_t spirv_bytes;
};

std::string NativeHeader() {
  return "stand-in " + std::to_string(Setting("STANDIN_BINARY_FORMAT", 1)) + "\n";
}

// Only a real GPU compiler knows what spills. STANDIN_SPILL_COMMAND prints it for a SPIR-V file.
uint32_t SpillBytes(std::string_view spirv) {
  const char* command = std::getenv("STANDIN_SPILL_COMMAND");
  if (command == nullptr) return 0;
  std::string path = std::filesystem::temp_directory_path() / "standin-XXXXXX";
  close(mkstemp(path.data()));
  std::ofstream(path, std::ios::binary) << spirv;
  std::array<char, 32> answer{};
  FILE* output = popen((std::string(command) + " '" + path + "'").c_str(), "r");
  const bool answered = output != nullptr && std::fgets(answer.data(), answer.size(), output);
  if (output == nullptr || pclose(output) != 0 || !answered) Misuse("the spill command failed");
  std::filesystem::remove(path);
  return std::strtoul(answer.data(), nullptr, 10);
}

void ReadNative(std::string_view bytes, _ze_module_handle_t& module) {
  const std::string header = NativeHeader();
  NativeSizes sizes{};
  if (!bytes.starts_with(header) || bytes.size() < header.size() + sizeof sizes) return;
  std::memcpy(&sizes, &bytes[header.size()], sizeof sizes);
  bytes.remove_prefix(header.size() + sizeof sizes);
  if (bytes.size() <= sizes.spirv_bytes) return;
  module.spill_bytes = sizes.spill_bytes;
  module.spirv = bytes.substr(0, sizes.spirv_bytes);
  module.program = LoadBinary(bytes.substr(sizes.spirv_bytes));
}

ze_result_t ModuleCreate(ze_context_handle_t /*context*/, ze_device_handle_t /*device*/,
                         const ze_module_desc_t* desc, ze_module_handle_t* out,
                         ze_module_build_log_handle_t* log) {
  const std::string_view bytes(reinterpret_cast<const char*>(desc->pInputModule), desc->inputSize);
  auto module = std::make_unique<_ze_module_handle_t>();
  if (desc->format == ZE_MODULE_FORMAT_NATIVE) {
    ReadNative(bytes, *module);
    if (!module->program || !module->program->handle) return ZE_RESULT_ERROR_INVALID_NATIVE_BINARY;
  } else {
    // Lets a test prove that native binaries were enough.
    if (Setting("STANDIN_COMPILER", 1) == 0) return ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE;
    if (!TheChip().has_float64 && DeclaresFloat64(bytes)) {
      // Intel's driver reports success, and only its log tells that the module has no program.
      if (log != nullptr) {
        *log = new _ze_module_build_log_handle_t{
            "error: Double type is not supported on this platform.\n"
            "error: backend compiler failed build.\n"};
      }
      *out = module.release();
      return ZE_RESULT_SUCCESS;
    }
    module->program = BuildSpirv(bytes, Setting("STANDIN_OPTIMISE", 0) != 0);
    if (log != nullptr) *log = new _ze_module_build_log_handle_t{module->program->log};
    if (module->program->handle == nullptr) return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    module->spill_bytes = SpillBytes(bytes);
    if (!module->program->is_optimised) module->spirv = bytes;
  }
  *out = module.release();
  return ZE_RESULT_SUCCESS;
}

ze_result_t ModuleDestroy(ze_module_handle_t module) {
  return module->kernels == 0 ? Delete(module) : Misuse("a kernel outlives its module");
}

ze_result_t Give(std::string_view bytes, size_t* size, void* out) {
  if (out != nullptr) std::memcpy(out, bytes.data(), std::min(*size, bytes.size()));
  *size = bytes.size();
  return ZE_RESULT_SUCCESS;
}

ze_result_t GetNativeBinary(ze_module_handle_t module, size_t* size, uint8_t* out) {
  const NativeSizes sizes{module->spill_bytes, static_cast<uint32_t>(module->spirv.size())};
  const std::string_view fields(reinterpret_cast<const char*>(&sizes), sizeof sizes);
  return Give(NativeHeader().append(fields) + module->spirv + module->program->Binary(), size, out);
}

ze_result_t GetKernelNames(ze_module_handle_t module, uint32_t* count, const char** out) {
  if (!module->program) return Misuse("Intel's driver would crash: the module failed to build");
  const std::vector<std::string>& names = module->program->kernel_names;
  *count = *count == 0 ? names.size() : std::min<size_t>(*count, names.size());
  for (uint32_t index = 0; out != nullptr && index < *count; ++index) {
    out[index] = names[index].c_str();
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t LogGetString(ze_module_build_log_handle_t log, size_t* size, char* out) {
  return Give({log->text.c_str(), log->text.size() + 1}, size, out);
}

ze_result_t KernelCreate(ze_module_handle_t module, const ze_kernel_desc_t* desc,
                         ze_kernel_handle_t* kernel) {
  cl_kernel handle = clCreateKernel(module->program->handle, desc->pKernelName, nullptr);
  if (handle == nullptr) return ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
  cl_uint count = 0;
  clGetKernelInfo(handle, CL_KERNEL_NUM_ARGS, sizeof count, &count, nullptr);
  *kernel = new _ze_kernel_handle_t{module, desc->pKernelName, {handle, clReleaseKernel}};
  (*kernel)->arguments.resize(count);
  ++module->kernels;
  return ZE_RESULT_SUCCESS;
}

ze_result_t KernelDestroy(ze_kernel_handle_t kernel) {
  // A launch that has yet to run shares the handle.
  if (kernel->handle.use_count() > 1)
    return Misuse(kernel->name + " is destroyed before it has run");
  --kernel->module->kernels;
  return Delete(kernel);
}

template <typename Value>
Value GroupInfo(cl_kernel kernel, cl_kernel_work_group_info what) {
  Value value{};
  clGetKernelWorkGroupInfo(kernel, OpenClDevice(), what, sizeof value, &value, nullptr);
  return value;
}

ze_result_t KernelGetProperties(ze_kernel_handle_t kernel, ze_kernel_properties_t* out) {
  *out = {.stype = out->stype, .pNext = out->pNext};
  out->numKernelArgs = kernel->arguments.size();
  out->spillMemSize = kernel->module->spill_bytes;
  return ZE_RESULT_SUCCESS;
}

ze_result_t SetGroupSize(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
  using Size = std::array<size_t, 3>;
  const Size group{x, y, z};
  const auto required = GroupInfo<Size>(kernel->handle.get(), CL_KERNEL_COMPILE_WORK_GROUP_SIZE);
  if (std::ranges::min(group) == 0 || std::ranges::max(group) > kMaxGroupSize ||
      x * y * z > kMaxGroupSize || (required != Size{} && required != group)) {
    return ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION;
  }
  kernel->group = group;
  return ZE_RESULT_SUCCESS;
}

ze_result_t SetArgument(ze_kernel_handle_t kernel, uint32_t index, size_t size, const void* value) {
  if (index >= kernel->arguments.size()) return Misuse(kernel->name + " has too few arguments");
  if (value == nullptr) {
    kernel->arguments[index] = Argument{nullptr, size};
    return ZE_RESULT_SUCCESS;
  }
  if (size != sizeof(void*)) return Misuse("an argument of " + kernel->name + " is no pointer");
  void* address = *static_cast<void* const*>(value);
  if (address != nullptr && Translate(address, 1) == nullptr) {
    return Misuse("an argument of " + kernel->name + " is not in device memory");
  }
  kernel->arguments[index] = Argument{address, 0};
  return ZE_RESULT_SUCCESS;
}

cl_kernel KernelToRun(const _ze_kernel_handle_t& kernel, uint64_t work_items) {
  _ze_module_handle_t& module = *kernel.module;
  module.work_items += work_items;
  if (module.spirv.empty() || module.work_items < kHotWorkItems) return kernel.handle.get();
  if (!module.optimised) module.optimised = BuildSpirv(module.spirv, /*optimise=*/true);
  std::shared_ptr<_cl_kernel>& handle = module.optimised_kernels[kernel.name];
  if (!handle) {
    handle = {clCreateKernel(module.optimised->handle, kernel.name.c_str(), nullptr),
              clReleaseKernel};
  }
  return handle.get();
}

ze_result_t Run(const _ze_kernel_handle_t& kernel, ze_group_count_t groups) {
  const std::array<size_t, 3> total{kernel.group[0] * groups.groupCountX,
                                    kernel.group[1] * groups.groupCountY,
                                    kernel.group[2] * groups.groupCountZ};
  cl_kernel handle = KernelToRun(kernel, total[0] * total[1] * total[2]);
  for (cl_uint index = 0; index < kernel.arguments.size(); ++index) {
    const auto [address, local_bytes] = *kernel.arguments[index];
    void* memory = address != nullptr ? Translate(address, 1) : nullptr;
    if (address != nullptr && memory == nullptr) {
      return Misuse("an argument of " + kernel.name + " was freed before it ran");
    }
    const cl_int status = local_bytes > 0 ? clSetKernelArg(handle, index, local_bytes, nullptr)
                                          : clSetKernelArgSVMPointer(handle, index, memory);
    if (status != CL_SUCCESS) {
      return Misuse("argument " + std::to_string(index) + " of " + kernel.name +
                    " is of the wrong kind");
    }
  }
  if (GroupInfo<cl_ulong>(handle, CL_KERNEL_LOCAL_MEM_SIZE) > TheChip().local_memory) {
    return Misuse(kernel.name + " needs more local memory than the GPU has");
  }
  cl_int status = clEnqueueNDRangeKernel(OpenClQueue(), handle, 3, nullptr, total.data(),
                                         kernel.group.data(), 0, nullptr, nullptr);
  if (status == CL_SUCCESS) status = clFinish(OpenClQueue());
  if (status == CL_SUCCESS) return ZE_RESULT_SUCCESS;
  return Misuse(kernel.name + " fails with OpenCL error " + std::to_string(status));
}

}  // namespace

ze_result_t PrepareLaunch(ze_kernel_handle_t kernel, ze_group_count_t groups, Command* command) {
  if (kernel->group[0] == 0) return Misuse(kernel->name + " has no group size");
  if (std::ranges::any_of(kernel->arguments, [](const auto& argument) { return !argument; })) {
    return Misuse(kernel->name + " has an argument that was never set");
  }
  if (kernel->arguments.size() * sizeof(void*) > kMaxArgumentBytes) {
    return Misuse(kernel->name + " has more arguments than the GPU takes");
  }
  *command = [state = *kernel, groups] { return Run(state, groups); };
  return ZE_RESULT_SUCCESS;
}

}  // namespace standin

using namespace standin;

ze_result_t zeGetModuleProcAddrTable(ze_api_version_t /*version*/, ze_module_dditable_t* table) {
  table->pfnCreate = ModuleCreate;
  table->pfnDestroy = ModuleDestroy;
  table->pfnGetNativeBinary = GetNativeBinary;
  table->pfnGetKernelNames = GetKernelNames;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetModuleBuildLogProcAddrTable(ze_api_version_t /*version*/,
                                             ze_module_build_log_dditable_t* table) {
  table->pfnGetString = LogGetString;
  table->pfnDestroy = Delete;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetKernelProcAddrTable(ze_api_version_t /*version*/, ze_kernel_dditable_t* table) {
  table->pfnCreate = KernelCreate;
  table->pfnDestroy = KernelDestroy;
  table->pfnGetProperties = KernelGetProperties;
  table->pfnSetGroupSize = SetGroupSize;
  table->pfnSetArgumentValue = SetArgument;
  return ZE_RESULT_SUCCESS;
}
