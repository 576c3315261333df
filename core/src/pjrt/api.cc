#include "pjrt/api.h"

#include "pjrt/objects.h"

namespace tenon::pjrt {
namespace {

// Never destroyed: other threads may be compiling while the process exits.
const Environment* current_environment = nullptr;

void InitializePlugin(PJRT_Plugin_Initialize_Args& /*args*/) {}

void PluginAttributes(PJRT_Plugin_Attributes_Args& args) {
  static constexpr std::array<int64_t, 3> kOldestStablehlo = {0, 9, 0};
  const auto version = [](std::string_view name, const std::array<int64_t, 3>& numbers) {
    PJRT_NamedValue value = NamedValue(name, PJRT_NamedValue_kInt64List);
    value.int64_array_value = numbers.data();
    value.value_size = numbers.size();
    return value;
  };
  static const std::array attributes = {
      version("stablehlo_current_version", CurrentEnvironment().stablehlo_version),
      version("stablehlo_minimum_version", kOldestStablehlo),
  };
  args.attributes = attributes.data();
  args.num_attributes = attributes.size();
}

#define TENON_MISSING(name) api.name = [](name##_Args*) { return Missing(#name); }

PJRT_Error* Missing(const char* name) {
  return new PJRT_Error{{Code::kUnimplemented, Concat("Tenon does not implement ", name, ".")}};
}

void BindMissing(PJRT_Api& api) {
  TENON_MISSING(PJRT_CopyToDeviceStream_Destroy);
  TENON_MISSING(PJRT_CopyToDeviceStream_AddChunk);
  TENON_MISSING(PJRT_CopyToDeviceStream_TotalBytes);
  TENON_MISSING(PJRT_CopyToDeviceStream_GranuleSize);
  TENON_MISSING(PJRT_CopyToDeviceStream_CurrentBytes);
  TENON_MISSING(PJRT_Client_CreateAliasBuffer);
  TENON_MISSING(PJRT_Client_FulfillAliasBuffer);
}

#undef TENON_MISSING

// Newer clients test some later entries for null without looking at the table's size.
struct PaddedApi {
  PJRT_Api api;
  std::array<void*, 128> later_entries;
};

PaddedApi MakeApi(const Environment& environment) {
  current_environment = new Environment(environment);
  PJRT_Api api{};
  api.struct_size = PJRT_Api_STRUCT_SIZE;
  api.pjrt_api_version = {PJRT_Api_Version_STRUCT_SIZE, nullptr, PJRT_API_MAJOR, PJRT_API_MINOR};
  TENON_BIND(api, PJRT_Plugin_Initialize, InitializePlugin);
  TENON_BIND(api, PJRT_Plugin_Attributes, PluginAttributes);
  BindEvents(api);
  BindClient(api);
  BindDevices(api);
  BindBuffers(api);
  BindTransferManager(api);
  BindExecutable(api);
  BindLoadedExecutable(api);
  BindTopologies(api);
  BindExtensions(api);
  BindMissing(api);
  return {api, {}};
}

}  // namespace

const Environment& CurrentEnvironment() { return *current_environment; }

PJRT_NamedValue NamedValue(std::string_view name, PJRT_NamedValue_Type type) {
  PJRT_NamedValue value{};
  value.struct_size = PJRT_NamedValue_STRUCT_SIZE;
  SetString(name, value.name, value.name_size);
  value.type = type;
  value.value_size = 1;
  return value;
}

const PJRT_Api* GetApi(const Environment& environment) {
  static const PaddedApi padded = MakeApi(environment);
  return &padded.api;
}

}  // namespace tenon::pjrt
