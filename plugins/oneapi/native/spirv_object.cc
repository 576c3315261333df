#include "spirv_object.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "tenon/guard.h"

namespace tenon::oneapi {
namespace {

constexpr std::string_view kBuildFailed = "backend compiler failed build";

class SpirvKernel final : public Kernel {
 public:
  SpirvKernel(ze::Module module, const char* name) : name_(name) {
    const ze::KernelDesc desc{.name = name};
    handle_ = ze::Create<ze::Kernel>(ze::Api().KernelCreate, module, &desc);
    ze::Api().KernelGetProperties(handle_.get(), &properties_);
  }

  void Launch(Stream& stream, const TenonLaunch& launch) override {
    CheckFits(launch, stream.device().gpu());
    const ze::GroupCount groups{launch.grid[0], launch.grid[1], launch.grid[2]};
    if (groups.x == 0 || groups.y == 0 || groups.z == 0) return;

    // The arguments are state of the kernel, until appending takes a copy of them.
    const std::scoped_lock lock(mutex_);
    const ze::Functions& api = ze::Api();
    if (!group_size_ || !std::ranges::equal(launch.block, *group_size_)) {
      api.KernelSetGroupSize(handle_.get(), launch.block[0], launch.block[1], launch.block[2]);
      group_size_ = std::to_array(launch.block);
    }
    for (uint32_t index = 0; index < launch.argument_count; ++index) {
      api.KernelSetArgumentValue(handle_.get(), index, sizeof(void*),
                                 static_cast<const void*>(&launch.arguments[index]));
    }
    if (launch.shared_bytes > 0) {
      api.KernelSetArgumentValue(handle_.get(), launch.argument_count, launch.shared_bytes,
                                 nullptr);
    }
    api.CommandListAppendLaunchKernel(stream.list(), handle_.get(), &groups, nullptr, 0, nullptr);
  }

  [[nodiscard]] uint64_t spill_bytes() const override { return properties_.spill_bytes; }

 private:
  void CheckFits(const TenonLaunch& launch, const Gpu& gpu) const {
    const size_t given = launch.argument_count + (launch.shared_bytes > 0 ? 1 : 0);
    if (given != properties_.argument_count) {
      driver::Reject("The kernel " + name_ + " takes " +
                     std::to_string(properties_.argument_count) + " arguments, but was given " +
                     std::to_string(given) + ".");
    }
    if (launch.shared_bytes > gpu.local_memory) {
      driver::Reject("The kernel " + name_ + " asks for " + std::to_string(launch.shared_bytes) +
                     " bytes of local memory, but the GPU has " + std::to_string(gpu.local_memory) +
                     ".");
    }
  }

  std::string name_;
  ze::Owned<ze::Kernel> handle_;
  ze::KernelProperties properties_{};
  std::mutex mutex_;
  std::optional<std::array<uint32_t, 3>> group_size_;
};

std::string TextOf(ze::BuildLog log) {
  size_t size = 0;
  const auto get = ze::Api().ModuleBuildLogGetString.unchecked;
  if (log == nullptr || get(log, &size, nullptr) != ze::Result::kSuccess) return {};
  std::string text(size, '\0');
  get(log, &size, text.data());
  text.resize(std::strlen(text.c_str()));
  return text.empty() ? text : " Its log:\n" + text;
}

class SpirvObject final : public CodeObject {
 public:
  SpirvObject(Device& device, uint32_t format, std::string_view bytes) {
    const ze::Functions& api = ze::Api();
    const ze::ModuleDesc desc{
        .format = format, .size = bytes.size(), .bytes = bytes.data(), .build_flags = kBuildFlags};
    ze::Module module = nullptr;
    ze::BuildLog log = nullptr;
    const ze::Result result =
        api.ModuleCreate.unchecked(device.context(), device.handle(), &desc, &module, &log);
    const ze::Owned<ze::BuildLog> owned_log(log);
    if (result != ze::Result::kSuccess) ze::Check(result, api.ModuleCreate.name, TextOf(log));
    module_.reset(module);
    // Some drivers report success all the same, as for float64 on a GPU with none, and crash later.
    if (const std::string text = TextOf(log); text.find(kBuildFailed) != std::string::npos) {
      ze::Check(ze::Result::kBuildFailure, api.ModuleCreate.name, text);
    }

    uint32_t count = 0;
    api.ModuleGetKernelNames(module, &count, nullptr);
    std::vector<const char*> names(count);
    api.ModuleGetKernelNames(module, &count, names.data());
    for (const char* name : names) kernels_.try_emplace(name, module, name);
  }

  Kernel* Find(std::string_view name) override {
    const auto found = kernels_.find(name);
    return found != kernels_.end() ? &found->second : nullptr;
  }

  [[nodiscard]] std::string Export() const override {
    size_t size = 0;
    ze::Api().ModuleGetNativeBinary(module_.get(), &size, nullptr);
    std::string bytes(kNativeMagic);
    bytes.resize(kNativeMagic.size() + size);
    auto* binary = reinterpret_cast<uint8_t*>(bytes.data() + kNativeMagic.size());
    ze::Api().ModuleGetNativeBinary(module_.get(), &size, binary);
    return bytes;
  }

 private:
  ze::Owned<ze::Module> module_;
  std::map<std::string, SpirvKernel, std::less<>> kernels_;
};

}  // namespace

std::unique_ptr<CodeObject> LoadSpirv(Device& device, std::string_view bytes) {
  return std::make_unique<SpirvObject>(device, ze::kFormatSpirv, bytes);
}

std::unique_ptr<CodeObject> LoadNative(Device& device, std::string_view bytes) {
  return std::make_unique<SpirvObject>(device, ze::kFormatNative,
                                       bytes.substr(kNativeMagic.size()));
}

}  // namespace tenon::oneapi
