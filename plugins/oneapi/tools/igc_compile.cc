// Compiles a SPIR-V module for Battlemage with Intel's GPU compiler, as the GPU driver would.
//
//     igc_compile INPUT.spv OUTPUT.zebin OPTIONS
#include <cif/common/cif_main.h>
#include <ocl_igc_interface/igc_ocl_device_ctx.h>

#include <cstdint>
#include <exception>
#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>

// libigc exports this, but none of its headers declares it.
extern "C" CIF::CIFMain* CIFCreateMain();

namespace {

// The Arc Pro B70.
constexpr uint64_t kProductFamily = 1274;
constexpr uint64_t kCoreFamily = 0x0c09;
constexpr uint16_t kDeviceId = 0xe223;
constexpr uint32_t kRenderBlock = (20U << 22U) | (1U << 14U) | 4U;
constexpr uint32_t kSlices = 8;
constexpr uint32_t kCores = 32;
constexpr uint32_t kEnginesPerCore = 8;
constexpr uint32_t kThreadsPerEngine = 8;

// The GPU driver adds these to every build.
constexpr std::string_view kInternalOptions =
    "-cl-intel-greater-than-4GB-buffer-required -cl-intel-has-buffer-offset-arg";

void DescribeDevice(IGC::IgcOclDeviceCtxTagOCL& device) {
  const auto platform = device.GetPlatformHandle();
  platform->SetProductFamily(kProductFamily);
  platform->SetRenderCoreFamily(kCoreFamily);
  platform->SetDisplayCoreFamily(kCoreFamily);
  platform->SetDeviceID(kDeviceId);
  platform->SetRenderBlockID(kRenderBlock);

  const auto system = device.GetGTSystemInfoHandle();
  system->SetSliceCount(kSlices);
  system->SetMaxSlicesSupported(kSlices);
  system->SetSubSliceCount(kCores);
  system->SetMaxSubSlicesSupported(kCores);
  system->SetDualSubSliceCount(kCores);
  system->SetMaxDualSubSlicesSupported(kCores);
  system->SetMaxEuPerSubSlice(kEnginesPerCore);
  system->SetEUCount(kCores * kEnginesPerCore);
  system->SetThreadCount(kCores * kEnginesPerCore * kThreadsPerEngine);
}

std::string Text(const CIF::Builtins::BufferSimple& buffer) {
  return {buffer.GetMemory<char>(), buffer.GetSizeRaw()};
}

std::string Compile(std::string_view module, std::string_view options) {
  const CIF::RAII::UPtr_t<CIF::CIFMain> library = CIF::RAII::UPtr(CIFCreateMain());
  const auto device = library->CreateInterface<IGC::IgcOclDeviceCtxTagOCL>();
  if (!device) throw std::runtime_error("libigc does not match its headers");
  DescribeDevice(*device);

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
  if (argc != 4) throw std::runtime_error("usage: igc_compile INPUT.spv OUTPUT.zebin OPTIONS");
  std::ifstream input(argv[1], std::ios::binary);
  if (!input) throw std::runtime_error(std::string("cannot read ") + argv[1]);
  const std::string module(std::istreambuf_iterator<char>(input), {});
  std::ofstream output(argv[2], std::ios::binary);
  if (!(output << Compile(module, argv[3]) << std::flush)) {
    throw std::runtime_error(std::string("cannot write ") + argv[2]);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
