// Compiling and executing.
#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <memory_resource>

#include "pjrt/executable.h"
#include "pjrt/messages.h"
#include "runtime/interrupts.h"
#include "runtime/loaded_program.h"
#include "runtime/transfer.h"

struct PJRT_LoadedExecutable {
  PJRT_Client* client = nullptr;
  std::shared_ptr<const tenon::Executable> executable;
  tenon::pjrt::CompileOptions options;
  std::vector<PJRT_Device*> devices;  // empty if it is portable

  std::mutex mutex;
  std::map<const PJRT_Device*, std::shared_ptr<const tenon::LoadedProgram>> loaded;
  bool deleted = false;
  std::optional<tenon::ExitHook> at_exit;
};

struct PJRT_DeviceAssignmentSerialized {
  std::string bytes;
};

namespace tenon::pjrt {
namespace {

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

void Unload(PJRT_LoadedExecutable& self) {
  decltype(self.loaded) unloaded;  // destroyed outside the lock
  const std::scoped_lock lock(self.mutex);
  self.deleted = true;
  unloaded.swap(self.loaded);
}

// `obtain` gives the executable for a target.
template <typename Obtain>
PJRT_LoadedExecutable* NewLoaded(PJRT_Client* client, std::string_view compile_options,
                                 const Obtain& obtain) {
  auto self = std::make_unique<PJRT_LoadedExecutable>();
  self->client = client;
  self->options = ReadCompileOptions(compile_options);
  PJRT_Device* device = FindDevice(*client, self->options.portable ? 0 : self->options.device);
  self->executable = obtain(client->client->compiler(), TargetOf(*device));
  if (!self->options.portable) self->devices = {device};
  LoadOn(*self, *device);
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

const PJRT_Device& ChooseDevice(const PJRT_LoadedExecutable& self, const PJRT_Device* asked) {
  if (!self.devices.empty()) {
    if (asked == nullptr || asked == self.devices[0]) return *self.devices[0];
    Fail(Code::kInvalidArgument, "The executable was compiled for ",
         self.devices[0]->description.short_text, ", not ", asked->description.short_text, ".");
  }
  if (asked == nullptr || asked->client != self.client ||
      TargetOf(*asked) != TargetOf(*self.client->devices[0])) {
    Fail(Code::kInvalidArgument,
         "A portable executable needs a device of its client that is like the first.");
  }
  return *asked;
}

RunOptions ReadRunOptions(const PJRT_LoadedExecutable& self, const PJRT_ExecuteOptions* given) {
  RunOptions options;
  options.callback_table = self.options.callback_table;
  if (given == nullptr) return options;
  if (TENON_HAS(*given, num_recv_ops) && given->num_send_ops + given->num_recv_ops > 0) {
    Fail(Code::kUnimplemented, "Tenon has no send and receive callbacks.");
  }
  if (TENON_HAS(*given, num_non_donatable_input_indices)) {
    options.keep_arguments = {given->non_donatable_input_indices,
                              given->num_non_donatable_input_indices};
  }
  if (TENON_HAS(*given, context) && given->context != nullptr) {
    options.user_data = given->context->user_data;
  }
  return options;
}

// An interrupt fails the results, not the call. So Python raises KeyboardInterrupt alone, as soon
// as the call returns.
EventPtr RunInterruptibly(const LoadedProgram& program, Host& host,
                          std::span<Buffer* const> arguments, RunOptions options,
                          std::span<std::shared_ptr<Storage>> results) {
  const InterruptScope interrupts(host);
  options.stop = interrupts.flag();
  try {
    return program.Run(arguments, options, results);
  } catch (const Error& error) {
    const bool started = std::ranges::find(results, nullptr) == results.end();
    if (error.code() != Code::kCancelled || !InterruptScope::Interrupted() || !started) throw;
    auto failed = std::make_shared<Event>();
    failed->Complete(error);
    return failed;
  }
}

// Kernels cannot read an argument that is in the host's memory, so they get a copy from `copies`.
Buffer* OnDevice(PJRT_Buffer* argument, const PJRT_Device& device, std::list<Buffer>& copies) {
  if (argument == nullptr) return nullptr;
  Buffer& buffer = argument->buffer;
  if (argument->memory->device != &device || &buffer.device() == device.device) return &buffer;
  return &copies.emplace_back(*device.device, buffer.shared_type(),
                              CopyToDevice(buffer, *device.device));
}

std::unique_ptr<PJRT_Buffer> NewResult(const PJRT_Device& device, const Output& output,
                                       Contents contents) {
  PJRT_Memory* memory = FindMemory(device, output.memory_kind);
  if (memory->holder != device.device) {
    const Buffer computed(*device.device, output.type, std::move(contents));
    contents = CopyToDevice(computed, *memory->holder);
  }
  return std::make_unique<PJRT_Buffer>(memory, output.type, std::move(contents));
}

void Execute(PJRT_LoadedExecutable_Execute_Args& args) {
  PJRT_LoadedExecutable& self = *args.executable;
  if (args.num_devices != 1) {
    Fail(Code::kInvalidArgument, "Got arguments for ", args.num_devices,
         " devices, but the executable runs on one.");
  }
  const PJRT_Device& device = ChooseDevice(self, args.execute_device);
  const std::vector<Output>& outputs = self.executable->program.outputs;

  std::array<std::byte, 1024> stack;
  std::pmr::monotonic_buffer_resource scratch(stack.data(), stack.size());
  std::pmr::vector<Buffer*> arguments(args.num_args, &scratch);
  std::list<Buffer> copies;
  for (size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = OnDevice(args.argument_lists[0][i], device, copies);
  }
  std::pmr::vector<std::shared_ptr<Storage>> results(outputs.size(), &scratch);
  const EventPtr done = RunInterruptibly(*LoadOn(self, device), self.client->client->host(),
                                         arguments, ReadRunOptions(self, args.options), results);

  // An argument is donated along with its copy.
  for (size_t i = 0; !copies.empty() && i < arguments.size(); ++i) {
    if (arguments[i]->IsDeleted()) args.argument_lists[0][i]->buffer.Donate();
  }
  std::pmr::vector<std::unique_ptr<PJRT_Buffer>> made(outputs.size(), &scratch);
  for (size_t i = 0; i < outputs.size(); ++i) {
    made[i] = NewResult(device, outputs[i], {std::move(results[i]), done});
  }
  for (size_t i = 0; i < outputs.size(); ++i) args.output_lists[0][i] = made[i].release();
  if (args.device_complete_events != nullptr) args.device_complete_events[0] = NewEvent(done);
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
  const std::vector<PJRT_Device*>& devices = args.executable->devices;
  args.serialized_device_assignment = new PJRT_DeviceAssignmentSerialized{
      devices.empty() ? "" : EncodeDeviceAssignment(devices[0]->description.id)};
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

CompileOptions ReadCompileOptions(std::string_view message) {
  const CompileOptions options = ParseCompileOptions(message);
  if (options.replicas > 1 || options.partitions > 1) {
    Fail(Code::kUnimplemented, "Tenon runs each program on one device, but this one has ",
         options.partitions, " partitions and ", options.replicas,
         " replicas. Set JAX_PLATFORMS=cpu to run it on stock JAX.");
  }
  return options;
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
