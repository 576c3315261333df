// Compiles a SPIR-V module with Intel's GPU compiler, as the GPU driver would.
//
//     igc_compile INPUT.spv OUTPUT.zebin OPTIONS CHIP
#include <cif/common/cif_main.h>
#include <ocl_igc_interface/igc_ocl_device_ctx.h>

#include <cstdint>
#include <exception>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

// libigc exports this, but none of its headers declares it.
extern "C" CIF::CIFMain* CIFCreateMain();

namespace {

struct Chip {
  uint64_t product_family, core_family;
  uint16_t device_id;
  uint32_t render_block, slices, cores, engines_per_core, threads_per_engine;
};

Chip ChipNamed(const std::string& name) {
  const std::map<std::string, Chip> chips{
      {"b70", {1274, 0x0c09, 0xe223, (20U << 22U) | (1U << 14U) | 4U, 8, 32, 8, 8}},
      {"a770", {1270, 0x0c07, 0x56a0, (12U << 22U) | (55U << 14U) | 8U, 8, 32, 16, 8}},
      {"iris_xe", {29, 18, 0x9a49, 12U << 22U, 1, 6, 16, 7}},
  };
  return chips.at(name);
}

// The GPU driver adds these to every build.
constexpr std::string_view kInternalOptions =
    "-cl-intel-greater-than-4GB-buffer-required -cl-intel-has-buffer-offset-arg";

void DescribeDevice(IGC::IgcOclDeviceCtxTagOCL& device, const Chip& chip) {
  const auto platform = device.GetPlatformHandle();
  platform->SetProductFamily(chip.product_family);
  platform->SetRenderCoreFamily(chip.core_family);
  platform->SetDisplayCoreFamily(chip.core_family);
  platform->SetDeviceID(chip.device_id);
  platform->SetRenderBlockID(chip.render_block);

  const auto system = device.GetGTSystemInfoHandle();
  system->SetSliceCount(chip.slices);
  system->SetMaxSlicesSupported(chip.slices);
  system->SetSubSliceCount(chip.cores);
  system->SetMaxSubSlicesSupported(chip.cores);
  system->SetDualSubSliceCount(chip.cores);
  system->SetMaxDualSubSlicesSupported(chip.cores);
  system->SetMaxEuPerSubSlice(chip.engines_per_core);
  system->SetEUCount(chip.cores * chip.engines_per_core);
  system->SetThreadCount(chip.cores * chip.engines_per_core * chip.threads_per_engine);
}

std::string Text(const CIF::Builtins::BufferSimple& buffer) {
  return {buffer.GetMemory<char>(), buffer.GetSizeRaw()};
}

std::string Compile(std::string_view module, std::string_view options, const Chip& chip) {
  const CIF::RAII::UPtr_t<CIF::CIFMain> library = CIF::RAII::UPtr(CIFCreateMain());
  const auto device = library->CreateInterface<IGC::IgcOclDeviceCtxTagOCL>();
  if (!device) throw std::runtime_error("libigc does not match its headers");
  DescribeDevice(*device, chip);

  const auto buffer = [&](std::string_view bytes) {
    return CIF::Builtins::CreateConstBuffer(library.get(), bytes.data(), bytes.size());
  };
  const auto translator =
      device->CreateTranslationCtx(IGC::CodeType::spirV, IGC::CodeType::oclGenBin);
  const auto output = translator->Translate(buffer(module).get(), buffer(options).get(),
                                            buffer(kInternalOptions).get(), nullptr, 0);
  if (!output) throw std::runtime_error("the compiler gave no answer");
  if (!output->Successful()) throw std::runtime_error(Text(*output->GetBuildLog()));
  std::cerr << Text(*output->GetBuildLog()).c_str();
  return Text(*output->GetOutput());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) throw std::runtime_error("usage: igc_compile INPUT.spv OUTPUT.zebin OPTIONS CHIP");
  std::ifstream input(argv[1], std::ios::binary);
  if (!input) throw std::runtime_error(std::string("cannot read ") + argv[1]);
  const std::string module(std::istreambuf_iterator<char>(input), {});
  std::ofstream output(argv[2], std::ios::binary);
  if (!(output << Compile(module, argv[3], ChipNamed(argv[4])) << std::flush)) {
    throw std::runtime_error(std::string("cannot write ") + argv[2]);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
