#include <algorithm>
#include <array>
#include <numeric>
#include <sstream>
#include <utility>

#include "pjrt/objects.h"
#include "runtime/host_memory.h"
#include "runtime/peers.h"

namespace tenon::pjrt {
namespace {

// On a device with host memory the last two are only other names for the first.
constexpr std::array<std::string_view, 3> kMemoryKinds = {"device", "pinned_host", "unpinned_host"};

void AddDevice(PJRT_Client& client, const PJRT_DeviceDescription& description) {
  PJRT_Device& added =
      client.owned_devices.emplace_back(PJRT_Device{&client, nullptr, description, {}});
  client.devices.push_back(&added);
  if (description.process != client.process) return;
  Device& device = *client.client->devices()[description.ordinal];
  added.device = &device;
  client.local_devices.push_back(&added);
  for (size_t i = 0; i < kMemoryKinds.size(); ++i) {
    Device* holder = i == 0 || device.has_host_memory() ? &device : &HostMemory();
    PJRT_Memory& memory = client.owned_memories.emplace_back(
        PJRT_Memory{&added, holder, static_cast<int>(client.memories.size()), static_cast<int>(i),
                    kMemoryKinds[i], Concat(description.short_text, ":", kMemoryKinds[i])});
    added.memories.push_back(&memory);
    client.memories.push_back(&memory);
  }
}

std::vector<Topology::Device> ReadJobDevices(const std::string& listed, size_t local_devices) {
  const Peers* const peers = Peers::Joined();
  if (peers == nullptr) Fail(Code::kFailedPrecondition, "This process has joined no job.");
  std::vector<Topology::Device> devices;
  std::istringstream lines(listed);
  for (Topology::Device device; lines >> device.process && lines.ignore() &&
                                std::getline(lines, device.kind, '\t') &&
                                std::getline(lines, device.target);) {
    if (device.process < 0 || device.process >= peers->count()) break;
    devices.push_back(device);
  }
  if (!lines.eof() || std::ssize(devices) > kMaxDevices ||
      std::cmp_not_equal(std::ranges::count(devices, peers->index(), &Topology::Device::process),
                         local_devices)) {
    Fail(Code::kInvalidArgument, "The option job_devices does not fit this process and its job.");
  }
  return devices;
}

// The option has the name and type that XLA's GPU clients give it. Without it, all are visible.
std::span<const int64_t> ReadVisibleDevices(std::span<const PJRT_NamedValue> values) {
  for (const PJRT_NamedValue& value : values) {
    if (std::string_view(value.name, value.name_size) != "visible_devices") continue;
    if (value.type != PJRT_NamedValue_kInt64List) {
      Fail(Code::kInvalidArgument, "Option visible_devices has the wrong type.");
    }
    return {value.int64_array_value, value.value_size};
  }
  return {};
}

void CreateClient(PJRT_Client_Create_Args& args) {
  const std::span<const PJRT_NamedValue> values(args.create_options, args.num_options);
  const ClientOptions options = ReadClientOptions(values);
  const Environment& environment = CurrentEnvironment();
  auto client = std::make_unique<PJRT_Client>();
  client->client = std::make_shared<Client>(
      options.backend, LoadDriver(options.driver_library), static_cast<int>(options.device_count),
      *environment.host, environment.disk_cache, ReadVisibleDevices(values));
  if (options.asynchronous) client->client->QueueCalls();
  Topology topology{options.backend, options.platform_name, {}};
  for (const auto& device : client->client->devices()) {
    topology.devices.push_back(
        {device->hardware()->info().kind, device->hardware()->info().target});
  }
  if (!options.job_devices.empty()) {
    topology.devices = ReadJobDevices(options.job_devices, topology.devices.size());
    client->process = Peers::Joined()->index();
  }
  client->topology = std::make_unique<PJRT_TopologyDescription>(std::move(topology));
  for (const auto* description : client->topology->descriptions) AddDevice(*client, *description);
  if (!std::ranges::all_of(client->client->devices(), &Device::is_synchronous)) {
    client->at_exit.emplace(ExitStage::kRelease, [&owned = client->client] { owned.reset(); });
  }
  args.client = client.release();
}

void DestroyClient(PJRT_Client_Destroy_Args& args) { DestroyUnlessInherited(args.client); }

void PlatformName(PJRT_Client_PlatformName_Args& args) {
  SetString(args.client->topology->topology.platform_name, args.platform_name,
            args.platform_name_size);
}

void PlatformVersion(PJRT_Client_PlatformVersion_Args& args) {
  SetString(args.client->topology->platform_version, args.platform_version,
            args.platform_version_size);
}

void ClientProcessIndex(PJRT_Client_ProcessIndex_Args& args) {
  args.process_index = args.client->process;
}

// `Peers` keeps its own watch on the other processes.
void UpdateProcessInfo(PJRT_Client_UpdateGlobalProcessInfo_Args& /*args*/) {}

void ClientDevices(PJRT_Client_Devices_Args& args) {
  SetList(args.client->devices, args.devices, args.num_devices);
}

void ClientAddressableDevices(PJRT_Client_AddressableDevices_Args& args) {
  SetList(args.client->local_devices, args.addressable_devices, args.num_addressable_devices);
}

void ClientMemories(PJRT_Client_AddressableMemories_Args& args) {
  SetList(args.client->memories, args.addressable_memories, args.num_addressable_memories);
}

PJRT_Device* DeviceAt(const std::vector<PJRT_Device*>& devices, int64_t index) {
  if (index < 0 || index >= std::ssize(devices)) {
    Fail(Code::kInvalidArgument, "There is no device ", index, " among ", devices.size(), ".");
  }
  return devices[static_cast<size_t>(index)];
}

void LookupDevice(PJRT_Client_LookupDevice_Args& args) {
  args.device = FindDevice(*args.client, args.id);
}

void LookupAddressableDevice(PJRT_Client_LookupAddressableDevice_Args& args) {
  args.addressable_device = DeviceAt(args.client->local_devices, args.local_hardware_id);
}

void DefaultAssignment(PJRT_Client_DefaultDeviceAssignment_Args& args) {
  const int64_t count = int64_t{args.num_replicas} * args.num_partitions;
  if (args.num_replicas < 1 || args.num_partitions < 1 ||
      count > std::ssize(args.client->devices) ||
      static_cast<size_t>(count) > args.default_assignment_size) {
    Fail(Code::kInvalidArgument, "Cannot assign ", args.num_replicas, " replicas of ",
         args.num_partitions, " partitions to ", args.client->devices.size(),
         " devices in an array of ", args.default_assignment_size, ".");
  }
  std::iota(args.default_assignment, args.default_assignment + count, 0);
}

}  // namespace

ClientOptions ReadClientOptions(std::span<const PJRT_NamedValue> values) {
  const Environment& environment = CurrentEnvironment();
  if (!environment.problem.empty()) Fail(Code::kFailedPrecondition, environment.problem);
  ClientOptions options = environment.defaults;
  for (const PJRT_NamedValue& value : values) {
    const std::string_view name(value.name, value.name_size);
    const auto require = [&](PJRT_NamedValue_Type type) {
      if (value.type != type) Fail(Code::kInvalidArgument, "Option ", name, " has the wrong type.");
    };
    const auto text = [&] {
      require(PJRT_NamedValue_kString);
      return std::string(value.string_value, value.value_size);
    };
    if (name == "backend") options.backend = text();
    if (name == "driver_library") options.driver_library = text();
    if (name == "platform_name") options.platform_name = text();
    if (name == "job_devices") options.job_devices = text();
    if (name == "asynchronous") {
      require(PJRT_NamedValue_kBool);
      options.asynchronous = value.bool_value;
    }
    // The second is the name that XLA's CPU client gives it.
    if (name == "device_count" ||
        (name == "cpu_device_count" && environment.defaults.platform_name == "cpu")) {
      require(PJRT_NamedValue_kInt64);
      options.device_count = value.int64_value;
    }
  }
  if (options.backend.empty()) Fail(Code::kInvalidArgument, "The option backend is missing.");
  if (options.platform_name.empty()) options.platform_name = "tenon_" + options.backend;
  if (options.device_count < 0 || options.device_count > kMaxDevices) {
    Fail(Code::kInvalidArgument, "Cannot make ", options.device_count, " devices.");
  }
  return options;
}

PJRT_Device* FindDevice(const PJRT_Client& client, int64_t id) {
  return DeviceAt(client.devices, id);
}

void BindClient(PJRT_Api& api) {
  TENON_BIND_TO(api, PJRT_Client_Create, CreateClient, client);
  TENON_BIND(api, PJRT_Client_Destroy, DestroyClient);
  TENON_BIND(api, PJRT_Client_PlatformName, PlatformName);
  TENON_BIND(api, PJRT_Client_PlatformVersion, PlatformVersion);
  TENON_BIND(api, PJRT_Client_ProcessIndex, ClientProcessIndex);
  TENON_BIND(api, PJRT_Client_UpdateGlobalProcessInfo, UpdateProcessInfo);
  TENON_BIND(api, PJRT_Client_Devices, ClientDevices);
  TENON_BIND(api, PJRT_Client_AddressableDevices, ClientAddressableDevices);
  TENON_BIND(api, PJRT_Client_AddressableMemories, ClientMemories);
  TENON_BIND(api, PJRT_Client_LookupDevice, LookupDevice);
  TENON_BIND(api, PJRT_Client_LookupAddressableDevice, LookupAddressableDevice);
  TENON_BIND(api, PJRT_Client_DefaultDeviceAssignment, DefaultAssignment);
}

}  // namespace tenon::pjrt
