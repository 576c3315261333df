// Modules and launches.
#include "isa/code_object.h"
#include "standin.h"

namespace standin {
namespace {

using isa::CodeObject;
using isa::Kernel;

enum Attribute : int { kMaxThreads = 0, kLdsBytes = 1, kScratchBytes = 3, kRegisters = 4 };
enum ExtraKey : uintptr_t { kBuffer = 1, kBufferSize = 2, kEnd = 3 };

constexpr uint64_t kMaxScratchBytes = 128 * 1024;

Handles<CodeObject> modules("module");

auto& Kernels() {
  static auto* const kernels = new std::map<Kernel*, CodeObject*>;
  return *kernels;
}

const std::shared_ptr<CodeObject>& ModuleOf(Kernel* kernel) {
  if (!Kernels().contains(kernel)) Misuse("no such kernel", kInvalidHandle);
  return modules[Kernels()[kernel]];
}

std::vector<uint8_t> FromPointers(const Kernel& kernel, void** pointers) {
  std::vector<uint8_t> bytes(kernel.argument_bytes);
  for (const isa::Argument& argument : kernel.arguments) {
    if (!argument.hidden()) std::memcpy(&bytes[argument.offset], *pointers++, argument.size);
  }
  return bytes;
}

std::vector<uint8_t> FromExtra(void** extra) {
  const auto key = [&](int at) { return reinterpret_cast<uintptr_t>(extra[at]); };
  if (key(0) != kBuffer || key(2) != kBufferSize || key(4) != kEnd) {
    Misuse("a launch's `extra` list is malformed");
  }
  const auto* first = static_cast<const uint8_t*>(extra[1]);
  return {first, first + *static_cast<const size_t*>(extra[3])};
}

void CheckShape(const Kernel& kernel, const isa::Launch& launch) {
  const auto refuse = [&](const std::string& why) {
    Misuse("kernel " + kernel.name + " is launched with " + why, kInvalidConfiguration);
  };
  uint64_t threads = 1;
  for (size_t axis = 0; axis < 3; ++axis) {
    const uint64_t side = launch.threads[axis], total = side * launch.groups[axis];
    if (total == 0 || total > UINT32_MAX) refuse(std::to_string(total) + " threads along an axis");
    if (axis < kernel.required_threads.size() && side != kernel.required_threads[axis]) {
      refuse("another workgroup than it was compiled for");
    }
    threads *= side;
    if (threads > std::min<uint64_t>(kernel.most_threads, 1024)) refuse("too many threads");
  }
  // A compute unit has four register files.
  if ((threads + 255) / 256 * kernel.budget.vectors > isa::kVectorRegisters) {
    refuse("more waves than its registers allow");
  }
  if (uint64_t{kernel.descriptor.lds_bytes} + launch.dynamic_lds_bytes > LdsBytes()) {
    refuse("more LDS than the chip has");
  }
  if (kernel.descriptor.scratch_bytes > kMaxScratchBytes) refuse("too much scratch");
}

}  // namespace

// A refusal is a fair answer, not a fault: the caller may have been given any bytes.
STANDIN_EXPORT Result hipModuleLoadData(CodeObject** module, const uint8_t* file) {
  return Call([&] {
    try {
      *module = modules.Add(std::make_shared<CodeObject>(file, TheChip(), CurrentDevice()));
    } catch (const isa::Fault& fault) {
      std::fprintf(stderr, "HIP stand-in: a code object is refused: %s\n", fault.what());
      const bool wrong_chip = dynamic_cast<const isa::WrongChip*>(&fault) != nullptr;
      throw Failure{wrong_chip ? kNoBinaryForGpu : kInvalidImage};
    }
  });
}

STANDIN_EXPORT Result hipModuleGetFunction(Kernel** kernel, CodeObject* module, const char* name) {
  return Call([&] {
    *kernel = modules[module]->Find(name);
    if (*kernel == nullptr) throw Failure{kNotFound};
    Kernels()[*kernel] = module;
  });
}

STANDIN_EXPORT Result hipModuleUnload(CodeObject* module) {
  return Call([&] {
    if (modules[module].use_count() > 1) Report("a module is unloaded before its launches end");
    std::erase_if(Kernels(), [&](const auto& entry) { return entry.second == module; });
    modules.Remove(module);
  });
}

STANDIN_EXPORT Result hipFuncGetAttribute(int* value, int attribute, Kernel* kernel) {
  return Call([&] {
    ModuleOf(kernel);
    const std::map<int, uint64_t> values{{kMaxThreads, kernel->most_threads},
                                         {kLdsBytes, kernel->descriptor.lds_bytes},
                                         {kScratchBytes, kernel->descriptor.scratch_bytes},
                                         {kRegisters, kernel->budget.vectors}};
    if (!values.contains(attribute)) Misuse("unknown attribute of a kernel");
    *value = static_cast<int>(values.at(attribute));
  });
}

STANDIN_EXPORT Result hipModuleLaunchKernel(Kernel* kernel, unsigned groups_x, unsigned groups_y,
                                            unsigned groups_z, unsigned threads_x,
                                            unsigned threads_y, unsigned threads_z,
                                            unsigned lds_bytes, Stream* stream, void** pointers,
                                            void** extra) {
  return Call([&] {
    const auto& module = ModuleOf(kernel);
    if (module->device != DeviceOf(stream) || module->device != CurrentDevice()) {
      Misuse("kernel " + kernel->name + " is launched on another device", kInvalidDevice);
    }
    if (pointers != nullptr && extra != nullptr) Misuse("a launch has two lists of arguments");
    isa::Launch launch{.groups = {groups_x, groups_y, groups_z},
                       .threads = {threads_x, threads_y, threads_z},
                       .dynamic_lds_bytes = lds_bytes,
                       .finds_races = Setting("STANDIN_RACES", 1) != 0};
    CheckShape(*kernel, launch);
    if (pointers != nullptr) launch.arguments = FromPointers(*kernel, pointers);
    if (extra != nullptr) launch.arguments = FromExtra(extra);
    static uint64_t launches = 0;
    const bool fatal = ++launches == Setting("STANDIN_LOSE_AT_LAUNCH", 0);
    Enqueue(stream, [module, kernel, fatal, launch = std::move(launch)] {
      if (fatal) return LoseDevices();
      isa::Run(*kernel, launch);
    });
  });
}

}  // namespace standin
