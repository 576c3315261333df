#include "module.h"

#include <elf.h>

#include <array>
#include <cstring>
#include <utility>

#include "tenon/guard.h"

namespace tenon::rocm {
namespace {

// HIP takes no size, and reads as far as the headers say.
void RequireWhole(std::string_view code) {
  Elf64_Ehdr header{};
  if (code.size() < sizeof(header) || !code.starts_with(ELFMAG)) {
    driver::Reject("A code object is not an ELF file.");
  }
  std::memcpy(&header, code.data(), sizeof(header));
  const auto holds = [&](uint64_t start, uint64_t size) {
    return start <= code.size() && size <= code.size() - start;
  };
  if (!holds(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)) ||
      !holds(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr))) {
    driver::Reject("A code object is cut short.");
  }
}

void* Key(uintptr_t key) {
  return reinterpret_cast<void*>(key);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void Kernel::Launch(hip::Stream stream, const TenonLaunch& launch) const {
  const std::span arguments(launch.arguments, launch.argument_count);
  std::string filled = layout ? layout->Fill(arguments) : std::string();
  void* buffer = layout ? filled.data() : static_cast<void*>(const_cast<void**>(launch.arguments));
  size_t size = layout ? filled.size() : arguments.size_bytes();
  std::array extra{Key(hip::kArgumentBuffer), buffer, Key(hip::kArgumentBufferSize),
                   static_cast<void*>(&size), Key(hip::kEndOfList)};
  hip::Api().ModuleLaunchKernel(
      handle, launch.grid[0], launch.grid[1], launch.grid[2], launch.block[0], launch.block[1],
      launch.block[2], launch.shared_bytes, stream, nullptr, size > 0 ? extra.data() : nullptr);
}

Module::Module(const Gpu& gpu, std::span<const TenonBytes> objects) : gpu_(gpu) {
  const hip::OnDevice current(gpu.ordinal);
  for (const TenonBytes& bytes : objects) {
    const std::string_view object(static_cast<const char*>(bytes.data), bytes.size);
    std::optional<WrappedKernel> wrapped = Unwrap(object);
    hip::Module module = Load(wrapped ? wrapped->code : object);
    if (wrapped) {
      Kernel kernel{.handle = nullptr, .layout = std::move(wrapped->layout)};
      hip::Api().ModuleGetFunction(&kernel.handle, module, wrapped->name_in_code.c_str());
      kernels_.emplace(std::move(wrapped->symbol), std::move(kernel));
    }
  }
}

// A library's kernel may come many times, with different values.
hip::Module Module::Load(std::string_view code) {
  for (const Loaded& loaded : loaded_) {
    if (loaded.code == code) return loaded.handle.get();
  }
  RequireWhole(code);
  Loaded& loaded = loaded_.emplace_back(Loaded{.code = std::string(code)});
  loaded.handle = hip::Create<hip::Module>(hip::Api().ModuleLoadData, loaded.code.data());
  return loaded.handle.get();
}

Kernel& Module::Find(const std::string& symbol) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = kernels_.find(symbol); known != kernels_.end()) return known->second;
  const hip::OnDevice current(gpu_.ordinal);
  const auto& find = hip::Api().ModuleGetFunction;
  for (const Loaded& loaded : loaded_) {
    hip::Kernel handle = nullptr;
    const hip::Result result = find.unchecked(&handle, loaded.handle.get(), symbol.c_str());
    if (result != hip::Result::kNotFound) {
      hip::Check(result, find.name);
      return kernels_.emplace(symbol, Kernel{.handle = handle}).first->second;
    }
    hip::ForgetFailure();
  }
  driver::Reject("No code object has the kernel " + symbol + ".");
}

}  // namespace tenon::rocm
