// Descriptions of devices, and compiling for them when they are absent.
#include <map>

#include "pjrt/executable.h"
#include "pjrt/objects.h"

PJRT_TopologyDescription::PJRT_TopologyDescription(tenon::pjrt::Topology described)
    : topology(std::move(described)),
      platform_version(tenon::Concat("tenon_", topology.backend, " ", TENON_VERSION)),
      target_attribute(tenon::pjrt::NamedValue("target", PJRT_NamedValue_kString)) {
  using tenon::Concat;
  std::map<int, int> counts;
  for (int id = 0; const tenon::pjrt::Topology::Device& device : topology.devices) {
    descriptions.push_back(&owned_descriptions.emplace_back(
        PJRT_DeviceDescription{id, device.process, counts[device.process]++, device.kind,
                               Concat("tenon_", topology.backend, ":", id),
                               Concat("TenonDevice(tenon_", topology.backend, ", id=", id, ")")}));
    ++id;
  }
  tenon::pjrt::SetString(topology.devices[0].target, target_attribute.string_value,
                         target_attribute.value_size);
}

struct PJRT_SerializedTopology {
  std::string bytes;
};

namespace tenon::pjrt {
namespace {

std::vector<Topology::Device> LocalDevices(const ClientOptions& options) {
  const TenonDriver& driver = LoadDriver(options.driver_library);
  const int count = CountDevices(driver, static_cast<int>(options.device_count));
  if (count <= 0) Fail(Code::kUnavailable, "The ", options.backend, " driver found no device.");
  std::vector<Topology::Device> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const DriverDevice device(driver, ordinal);
    devices.push_back({device.info().kind, device.info().target});
  }
  return devices;
}

// The name is a driver's target string. With none, the topology is this machine's.
void CreateTopology(PJRT_TopologyDescription_Create_Args& args) {
  const ClientOptions options = ReadClientOptions({args.create_options, args.num_options});
  const std::string target(std::string_view(args.topology_name, args.topology_name_size));
  Topology topology{options.backend, options.platform_name, {}};
  if (target.empty()) {
    topology.devices = LocalDevices(options);
  } else if (target.find('=') != std::string::npos) {
    topology.devices.assign(std::max<size_t>(options.device_count, 1), {options.backend, target});
  } else {
    Fail(Code::kInvalidArgument, "\"", target, "\" is not a topology's name. Use the target ",
         "that `tenon doctor` prints on the machine to compile for.");
  }
  args.topology = new PJRT_TopologyDescription(std::move(topology));
}

void DestroyTopology(PJRT_TopologyDescription_Destroy_Args& args) { delete args.topology; }

void ClientTopology(PJRT_Client_TopologyDescription_Args& args) {
  args.topology = args.client->topology.get();
}

void TopologyPlatformName(PJRT_TopologyDescription_PlatformName_Args& args) {
  SetString(args.topology->topology.platform_name, args.platform_name, args.platform_name_size);
}

void TopologyPlatformVersion(PJRT_TopologyDescription_PlatformVersion_Args& args) {
  SetString(args.topology->platform_version, args.platform_version, args.platform_version_size);
}

void TopologyDevices(PJRT_TopologyDescription_GetDeviceDescriptions_Args& args) {
  SetList(args.topology->descriptions, args.descriptions, args.num_descriptions);
}

void TopologyAttributes(PJRT_TopologyDescription_Attributes_Args& args) {
  args.attributes = &args.topology->target_attribute;
  args.num_attributes = 1;
}

void SerializeTopology(PJRT_TopologyDescription_Serialize_Args& args) {
  args.serialized_topology = new PJRT_SerializedTopology{EncodeTopology(args.topology->topology)};
  args.serialized_topology_deleter = [](PJRT_SerializedTopology* serialized) { delete serialized; };
  SetString(args.serialized_topology->bytes, args.serialized_bytes, args.serialized_bytes_size);
}

void DeserializeTopology(PJRT_TopologyDescription_Deserialize_Args& args) {
  args.topology = new PJRT_TopologyDescription(
      ParseTopology({args.serialized_topology, args.serialized_topology_size}));
}

void CompileForTopology(PJRT_Compile_Args& args) {
  if (args.topology == nullptr) Fail(Code::kInvalidArgument, "There is no topology.");
  const Topology& topology = args.topology->topology;
  const CompileOptions options =
      ParseCompileOptions({args.compile_options, args.compile_options_size});
  const int64_t id = options.portable ? 0 : options.devices[0];
  if (id < 0 || id >= std::ssize(topology.devices)) {
    Fail(Code::kInvalidArgument, "There is no device ", id, " among ", topology.devices.size(),
         ".");
  }
  const Environment& environment = CurrentEnvironment();
  Compiler compiler(topology.backend, *environment.host, environment.disk_cache);
  const auto executable =
      compiler.Compile(SourceOf(args.program), topology.devices[static_cast<size_t>(id)].target);
  CheckSpread(executable->program, options);
  args.executable = new PJRT_Executable(executable, options);
}

}  // namespace

void BindTopologies(PJRT_Api& api) {
  TENON_BIND(api, PJRT_TopologyDescription_Create, CreateTopology);
  TENON_BIND(api, PJRT_TopologyDescription_Destroy, DestroyTopology);
  TENON_BIND(api, PJRT_Client_TopologyDescription, ClientTopology);
  TENON_BIND(api, PJRT_TopologyDescription_PlatformName, TopologyPlatformName);
  TENON_BIND(api, PJRT_TopologyDescription_PlatformVersion, TopologyPlatformVersion);
  TENON_BIND(api, PJRT_TopologyDescription_GetDeviceDescriptions, TopologyDevices);
  TENON_BIND(api, PJRT_TopologyDescription_Attributes, TopologyAttributes);
  TENON_BIND(api, PJRT_TopologyDescription_Serialize, SerializeTopology);
  TENON_BIND(api, PJRT_TopologyDescription_Deserialize, DeserializeTopology);
  TENON_BIND(api, PJRT_Compile, CompileForTopology);
}

}  // namespace tenon::pjrt
