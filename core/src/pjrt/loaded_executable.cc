// Compiling and loading.
#include "pjrt/loaded_executable.h"

#include <algorithm>
#include <set>

#include "pjrt/executable.h"

struct PJRT_DeviceAssignmentSerialized {
  std::string bytes;
};

namespace tenon::pjrt {
namespace {

void Unload(PJRT_LoadedExecutable& self) {
  decltype(self.loaded) unloaded;  // destroyed outside the lock
  const std::scoped_lock lock(self.mutex);
  self.deleted = true;
  unloaded.swap(self.loaded);
}

// Each process compiles for its own devices, so only those must be alike.
void AssignDevices(PJRT_LoadedExecutable& self) {
  const CompileOptions& options = self.options;
  if (std::set(options.devices.begin(), options.devices.end()).size() < options.devices.size()) {
    Fail(Code::kInvalidArgument, "The device assignment names a device twice.");
  }
  std::vector<PJRT_Device*>& devices = self.devices;
  for (int32_t rank = 0; rank < std::ssize(options.devices); ++rank) {
    PJRT_Device& device = *FindDevice(*self.client, options.devices[rank]);
    if (device.device == nullptr) continue;
    devices.push_back(&device);
    self.ranks.push_back(rank);
    if (TargetOf(device) == TargetOf(*devices[0])) continue;
    Fail(Code::kInvalidArgument, "A program's devices must be alike, but ",
         devices[0]->description.short_text, " and ", device.description.short_text, " differ.");
  }
}

std::optional<Placement> PlacementOf(const PJRT_LoadedExecutable& self) {
  if (self.devices.empty() || self.devices.size() == self.options.devices.size()) return {};
  const Program& program = self.executable->program;
  bool exchanges = false;
  ForEach<CustomCall>(program.steps, [&](const CustomCall& call) {
    exchanges = exchanges || (call.is_collective() && !call.operands.empty());
  });
  if (!exchanges) return {};
  Placement placement{Peers::Joined(), {}};
  for (const int64_t id : self.options.devices) {
    const PJRT_DeviceDescription& device = FindDevice(*self.client, id)->description;
    placement.ranks.push_back({device.process, device.ordinal});
  }
  return placement;
}

// `obtain` gives the executable for a target.
template <typename Obtain>
PJRT_LoadedExecutable* NewLoaded(PJRT_Client* client, std::string_view compile_options,
                                 const Obtain& obtain) {
  auto self = std::make_unique<PJRT_LoadedExecutable>();
  self->client = client;
  const CompileOptions& options = self->options = ParseCompileOptions(compile_options);
  if (options.portable && options.devices.size() > 1) {
    Fail(Code::kInvalidArgument, "A portable executable runs on one device.");
  }
  if (!options.portable) AssignDevices(*self);
  const PJRT_Device& first = self->devices.empty() ? *client->local_devices[0] : *self->devices[0];
  self->executable = obtain(client->client->compiler(), TargetOf(first));
  CheckSpread(self->executable->program, options);
  self->placement = PlacementOf(*self);
  self->pace = std::make_shared<Pace>(self->executable->program);
  LoadOn(*self, first);
  for (const PJRT_Device* device : self->devices) LoadOn(*self, *device);
  if (client->at_exit) self->at_exit.emplace(ExitStage::kRelease, [&it = *self] { Unload(it); });
  return self.release();
}

void CompileAndLoad(PJRT_Client_Compile_Args& args) {
  const std::string_view source = SourceOf(args.program);
  args.executable = NewLoaded(args.client, {args.compile_options, args.compile_options_size},
                              [&](Compiler& compiler, std::string_view target) {
                                return compiler.Compile(source, target);
                              });
}

void DeserializeAndLoad(PJRT_Executable_DeserializeAndLoad_Args& args) {
  const SavedExecutable saved =
      ReadSaved({args.serialized_executable, args.serialized_executable_size});
  std::string_view options = saved.compile_options;
  if (TENON_HAS(args, overridden_serialized_compile_options_size) &&
      args.overridden_serialized_compile_options != nullptr &&
      args.overridden_serialized_compile_options_size > 0) {
    options = {args.overridden_serialized_compile_options,
               args.overridden_serialized_compile_options_size};
  }
  args.loaded_executable = NewLoaded(
      args.client, options,
      [&](Compiler& compiler, std::string_view target) { return compiler.Restore(saved, target); });
}

void DestroyLoaded(PJRT_LoadedExecutable_Destroy_Args& args) {
  DestroyUnlessInherited(args.executable);
}

void DeleteLoaded(PJRT_LoadedExecutable_Delete_Args& args) { Unload(*args.executable); }

void LoadedIsDeleted(PJRT_LoadedExecutable_IsDeleted_Args& args) {
  const std::scoped_lock lock(args.executable->mutex);
  args.is_deleted = args.executable->deleted;
}

void GetExecutable(PJRT_LoadedExecutable_GetExecutable_Args& args) {
  args.executable =
      new PJRT_Executable(args.loaded_executable->executable, args.loaded_executable->options);
}

void LoadedDevices(PJRT_LoadedExecutable_AddressableDevices_Args& args) {
  SetList(args.executable->devices, args.addressable_devices, args.num_addressable_devices);
}

void LoadedFingerprint(PJRT_LoadedExecutable_Fingerprint_Args& args) {
  SetString(args.executable->executable->key, args.executable_fingerprint,
            args.executable_fingerprint_size);
}

void GetDeviceAssignment(PJRT_LoadedExecutable_GetDeviceAssignment_Args& args) {
  const CompileOptions& options = args.executable->options;
  args.serialized_device_assignment =
      new PJRT_DeviceAssignmentSerialized{options.portable ? "" : EncodeDeviceAssignment(options)};
  args.serialized_device_assignment_deleter = [](PJRT_DeviceAssignmentSerialized* serialized) {
    delete serialized;
  };
  SetString(args.serialized_device_assignment->bytes, args.serialized_bytes,
            args.serialized_bytes_size);
}

void CreateContext(PJRT_ExecuteContext_Create_Args& args) {
  args.context = new PJRT_ExecuteContext;
}
void DestroyContext(PJRT_ExecuteContext_Destroy_Args& args) { delete args.context; }

}  // namespace

std::string_view SourceOf(const PJRT_Program* program) {
  if (program == nullptr || !TENON_HAS(*program, format_size)) {
    Fail(Code::kInvalidArgument, "There is no program to compile.");
  }
  const std::string_view format(program->format, program->format_size);
  if (format != "mlir") {
    Fail(Code::kUnimplemented, "Tenon compiles StableHLO (format \"mlir\"), not \"", format, "\".");
  }
  return {program->code, program->code_size};
}

std::string_view TargetOf(const PJRT_Device& device) {
  return device.device->hardware()->info().target;
}

std::shared_ptr<const LoadedProgram> LoadOn(PJRT_LoadedExecutable& self,
                                            const PJRT_Device& device) {
  std::unique_lock lock(self.mutex);
  if (self.deleted) Fail(Code::kInvalidArgument, "The executable has been deleted.");
  if (const auto found = self.loaded.find(&device); found != self.loaded.end())
    return found->second;
  // Loading calls the host and handlers, so no lock may be held.
  lock.unlock();
  for (const Output& output : self.executable->program.outputs) {
    FindMemory(device, output.memory_kind);
  }
  const auto loaded =
      std::make_shared<LoadedProgram>(self.executable, *device.device, self.client->client->host());
  const std::scoped_lock relock(self.mutex);
  return self.loaded.emplace(&device, loaded).first->second;
}

void CheckSpread(const Program& program, const CompileOptions& options) {
  if (program.replicas == options.replicas && program.partitions == options.partitions) return;
  Fail(Code::kInvalidArgument, "The options ask for ", options.replicas, " replicas and ",
       options.partitions, " partitions, but the module's mhlo.num_replicas and ",
       "mhlo.num_partitions are ", program.replicas, " and ", program.partitions, ".");
}

void BindLoadedExecutable(PJRT_Api& api) {
  TENON_BIND_TO(api, PJRT_Executable_DeserializeAndLoad, DeserializeAndLoad, loaded_executable);
  TENON_BIND(api, PJRT_Client_Compile, CompileAndLoad);
  TENON_BIND(api, PJRT_LoadedExecutable_Execute, Execute);
  TENON_BIND(api, PJRT_LoadedExecutable_Destroy, DestroyLoaded);
  TENON_BIND(api, PJRT_LoadedExecutable_Delete, DeleteLoaded);
  TENON_BIND(api, PJRT_LoadedExecutable_IsDeleted, LoadedIsDeleted);
  TENON_BIND(api, PJRT_LoadedExecutable_GetExecutable, GetExecutable);
  TENON_BIND(api, PJRT_LoadedExecutable_AddressableDevices, LoadedDevices);
  TENON_BIND(api, PJRT_LoadedExecutable_Fingerprint, LoadedFingerprint);
  TENON_BIND(api, PJRT_LoadedExecutable_GetDeviceAssignment, GetDeviceAssignment);
  TENON_BIND(api, PJRT_ExecuteContext_Create, CreateContext);
  TENON_BIND(api, PJRT_ExecuteContext_Destroy, DestroyContext);
}

}  // namespace tenon::pjrt
