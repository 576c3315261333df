#include "gpus.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <optional>
#include <sstream>

#include "level_zero.h"
#include "tenon/guard.h"

namespace tenon::oneapi {
namespace {

constexpr uint32_t kIntel = 0x8086;
// The PCI ids of Battlemage's larger chip.
constexpr uint32_t kFirstG31 = 0xe220, kLastG31 = 0xe223;
constexpr uint32_t kSubgroupSize = 16;
// Older drivers may ignore the flag that keeps a command list in order.
constexpr uint32_t kOldestApi = (1U << 16U) | 5U;

template <typename Item, typename Query, typename... Arguments>
std::vector<Item> List(const Query& query, Arguments... arguments) {
  uint32_t count = 0;
  query(arguments..., &count, nullptr);
  std::vector<Item> items(count);
  if (count > 0) query(arguments..., &count, items.data());
  items.resize(count);
  return items;
}

std::string CompilerOf(ze::Driver driver, const ze::Uuid& native_format) {
  ze::DriverProperties properties{};
  ze::Api().DriverGetProperties(driver, &properties);
  std::ostringstream text;
  text << properties.version << '-' << std::hex << std::setfill('0');
  for (const unsigned byte : native_format) text << std::setw(2) << byte;
  return text.str();
}

std::optional<uint32_t> ComputeQueueGroup(ze::Device device) {
  const auto groups =
      List<ze::QueueGroupProperties>(ze::Api().DeviceGetCommandQueueGroupProperties, device);
  for (uint32_t index = 0; index < groups.size(); ++index) {
    if ((groups[index].flags & ze::kQueueGroupComputes) != 0) return index;
  }
  return std::nullopt;
}

// Returns nothing for a device that cannot run Tenon's kernels.
std::optional<Gpu> Describe(ze::Driver driver, ze::Device handle) {
  const ze::Functions& api = ze::Api();
  ze::IpVersion ip{};
  ze::DeviceProperties device{.next = &ip};
  api.DeviceGetProperties(handle, &device);
  if (device.type != ze::kDeviceTypeGpu || device.vendor_id != kIntel) return std::nullopt;

  ze::ComputeProperties compute{};
  api.DeviceGetComputeProperties(handle, &compute);
  const std::optional<uint32_t> queue_group = ComputeQueueGroup(handle);
  if (!queue_group || std::ranges::count(compute.subgroup_sizes, kSubgroupSize) == 0) {
    return std::nullopt;
  }

  ze::DotProductProperties products{};
  ze::ModuleProperties module{.next = &products};
  api.DeviceGetModuleProperties(handle, &module);
  // The matrix instruction of chips that also have sub-groups of 8 takes other operands.
  const bool has_dpas =
      (products.flags & ze::kModuleHasDpas) != 0 && device.simd_width == kSubgroupSize;
  std::ostringstream target;
  target << "device=0x" << std::hex << device.device_id << std::dec << ";ip=" << (ip.version >> 22U)
         << '.' << ((ip.version >> 14U) & 0xffU) << '.' << (ip.version & 0x3fU)
         << ";subgroup=" << kSubgroupSize << ";threads=" << compute.max_group_size
         << ";shared=" << compute.local_memory
         << ";units=" << device.slices * device.subslices_per_slice << ";dpas=" << has_dpas
         << ";f64=" << ((module.flags & ze::kModuleHasFp64) != 0)
         << ";argument_bytes=" << module.max_argument_bytes;

  const auto memories = List<ze::MemoryProperties>(api.DeviceGetMemoryProperties, handle);
  return Gpu{.driver = driver,
             .handle = handle,
             .name = {device.name.data(), strnlen(device.name.data(), device.name.size())},
             .target = target.str(),
             .compiler = CompilerOf(driver, module.native_format),
             .is_integrated = (device.flags & ze::kDeviceIsIntegrated) != 0,
             .memory_bytes = memories.empty() ? device.max_allocation : memories.front().size,
             .max_allocation = device.max_allocation,
             .local_memory = compute.local_memory,
             .compute_queue_group = *queue_group};
}

unsigned ReadHex(const std::filesystem::path& file) {
  unsigned number = 0;
  std::ifstream(file) >> std::hex >> number;
  return number;
}

// A driver that is too old for a card leaves it out in silence, and may offer an integrated GPU.
std::string MissedCard(const std::vector<Gpu>& found) {
  const bool is_masked = std::getenv("ZE_AFFINITY_MASK") != nullptr;
  if (is_masked || !std::ranges::all_of(found, &Gpu::is_integrated)) return {};
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/bus/pci/devices", ignored)) {
    const unsigned id = ReadHex(entry.path() / "device");
    if (id >= kFirstG31 && id <= kLastG31 && ReadHex(entry.path() / "vendor") == kIntel) {
      return "Level Zero does not list the Arc Pro B70, or its kin, at " +
             entry.path().filename().string() +
             ". It needs Intel's GPU driver (libze-intel-gpu1) 25.27 or later, and access to "
             "/dev/dri through the group `render`.";
    }
  }
  return {};
}

std::vector<Gpu> FindGpus() {
  const ze::Functions& api = ze::Api();
  std::vector<ze::Driver> drivers;
  if (const ze::Result result = api.Init.unchecked(ze::kInitGpuOnly);
      result != ze::Result::kUninitialized) {
    ze::Check(result, api.Init.name);
    drivers = List<ze::Driver>(api.DriverGet);
  }

  std::vector<Gpu> gpus;
  bool too_old = false;
  for (const ze::Driver driver : drivers) {
    uint32_t version = 0;
    api.DriverGetApiVersion(driver, &version);
    too_old |= version < kOldestApi;
    if (version < kOldestApi) continue;
    for (const ze::Device device : List<ze::Device>(api.DeviceGet, driver)) {
      if (std::optional<Gpu> gpu = Describe(driver, device)) gpus.push_back(*std::move(gpu));
    }
  }
  const std::string missed = MissedCard(gpus);
  if (gpus.empty() && !missed.empty()) throw driver::Error(TENON_UNAVAILABLE, missed);
  if (!missed.empty()) std::fprintf(stderr, "tenon_oneapi: %s\n", missed.c_str());
  if (gpus.empty()) {
    throw driver::Error(
        TENON_UNAVAILABLE,
        too_old ? "The GPU's driver is older than Level Zero 1.5. Install a newer one."
                : "Level Zero finds no Intel GPU. It needs the card, Intel's GPU driver "
                  "(libze-intel-gpu1), and access to /dev/dri through the group `render`.");
  }
  if (!std::ranges::all_of(gpus, &Gpu::is_integrated)) {
    std::erase_if(gpus, [](const Gpu& gpu) { return gpu.is_integrated; });
  }
  return gpus;
}

}  // namespace

const std::vector<Gpu>& Gpus() {
  // Never destroyed: other threads may still use a device during exit.
  static const auto* const gpus = new std::vector<Gpu>(FindGpus());
  return *gpus;
}

}  // namespace tenon::oneapi
