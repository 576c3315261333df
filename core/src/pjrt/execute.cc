// Running a loaded executable, on one device or on several.
#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <memory_resource>

#include "pjrt/loaded_executable.h"
#include "runtime/dispatch.h"
#include "runtime/interrupts.h"
#include "runtime/transfer.h"

namespace tenon::pjrt {
namespace {

const PJRT_Device& ChooseDevice(const PJRT_LoadedExecutable& self, const PJRT_Device* asked) {
  if (!self.devices.empty()) {
    if (asked == nullptr || asked == self.devices[0]) return *self.devices[0];
    Fail(Code::kInvalidArgument, "The executable was compiled for ",
         self.devices[0]->description.short_text, ", not ", asked->description.short_text, ".");
  }
  if (asked == nullptr || asked->client != self.client || asked->device == nullptr ||
      TargetOf(*asked) != TargetOf(*self.client->local_devices[0])) {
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

// Kernels cannot read an argument that is in the host's memory, so they get a copy from `copies`.
Buffer* OnDevice(PJRT_Buffer* argument, const PJRT_Device& device, std::list<Buffer>& copies) {
  if (argument == nullptr) return nullptr;
  Await(argument->filled);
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

// One device's part of a call.
class DeviceRun {
 public:
  DeviceRun(PJRT_LoadedExecutable& self, const PJRT_Device& device,
            std::span<PJRT_Buffer* const> given)
      : device_(device),
        outputs_(self.executable->program.outputs),
        program_(LoadOn(self, device)),
        given_(given),
        results_(outputs_.size(), &scratch_) {
    arguments_.reserve(given.size());
    for (PJRT_Buffer* argument : given) arguments_.push_back(OnDevice(argument, device, copies_));
  }

  CallPart Part(int32_t rank) { return {program_.get(), arguments_, results_, rank}; }
  bool has_started() const { return std::ranges::find(results_, nullptr) == results_.end(); }

  void MakeResults(const EventPtr& ready) {
    // An argument is donated along with its copy.
    for (size_t i = 0; !copies_.empty() && i < arguments_.size(); ++i) {
      if (arguments_[i]->IsDeleted()) given_[i]->buffer.Donate();
    }
    made_.reserve(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      made_.push_back(NewResult(device_, outputs_[i], {std::move(results_[i]), ready}));
    }
  }

  void HandOver(PJRT_LoadedExecutable_Execute_Args& args, size_t position, const EventPtr& done) {
    for (size_t i = 0; i < made_.size(); ++i) args.output_lists[position][i] = made_[i].release();
    if (args.device_complete_events != nullptr) {
      args.device_complete_events[position] = NewEvent(done);
    }
  }

 private:
  const PJRT_Device& device_;
  const std::vector<Output>& outputs_;
  std::shared_ptr<const LoadedProgram> program_;
  std::span<PJRT_Buffer* const> given_;
  std::array<std::byte, 1024> stack_;
  std::pmr::monotonic_buffer_resource scratch_{stack_.data(), stack_.size()};
  std::list<Buffer> copies_;
  std::pmr::vector<Buffer*> arguments_{&scratch_};
  std::pmr::vector<std::shared_ptr<Storage>> results_;
  std::pmr::vector<std::unique_ptr<PJRT_Buffer>> made_{&scratch_};
};

// An interrupt fails the results, not the call. So Python raises KeyboardInterrupt alone, as soon
// as the call returns.
template <typename Runs>
void Finish(PJRT_LoadedExecutable_Execute_Args& args, Runs& runs, std::span<CallPart> parts) {
  const PJRT_LoadedExecutable& self = *args.executable;
  Client& client = *self.client->client;
  ProgramCall call{.parts = parts,
                   .options = ReadRunOptions(self, args.options),
                   .is_team = self.options.devices.size() > 1,
                   .placement = self.placement ? &*self.placement : nullptr};
  {
    const InterruptScope interrupts(client.host());
    call.options.stop = interrupts.flag() != nullptr ? interrupts.flag() : RunScope::StopFlag();
    try {
      Dispatch(call, self.pace, client);
    } catch (const Error& error) {
      client.host().SleepIfExiting();  // callbacks fail from then on
      const bool started = std::ranges::all_of(runs, &DeviceRun::has_started);
      if (error.code() != Code::kCancelled || !InterruptScope::Interrupted() || !started) throw;
      const auto failed = std::make_shared<Event>();
      failed->Complete(error);
      for (CallPart& part : parts) part.completion = {failed, failed};
    }
  }
  for (size_t i = 0; i < parts.size(); ++i) runs[i].MakeResults(parts[i].completion.results);
  for (size_t i = 0; i < parts.size(); ++i) runs[i].HandOver(args, i, parts[i].completion.effects);
}

}  // namespace

void Execute(PJRT_LoadedExecutable_Execute_Args& args) {
  PJRT_LoadedExecutable& self = *args.executable;
  const size_t count = self.options.portable ? 1 : self.devices.size();
  if (args.num_devices != count) {
    Fail(Code::kInvalidArgument, "Got arguments for ", args.num_devices,
         " devices, but the executable runs on ", count, ".");
  }
  if (count == 0) return;
  const auto given = [&](size_t i) {
    return args.num_args > 0 ? std::span(args.argument_lists[i], args.num_args)
                             : std::span<PJRT_Buffer* const>();
  };
  if (self.options.devices.size() == 1) {
    std::array runs{DeviceRun(self, ChooseDevice(self, args.execute_device), given(0))};
    std::array parts{runs[0].Part(0)};
    return Finish(args, runs, parts);
  }
  std::deque<DeviceRun> runs;
  std::vector<CallPart> parts;
  parts.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    parts.push_back(runs.emplace_back(self, *self.devices[i], given(i)).Part(self.ranks[i]));
  }
  Finish(args, runs, parts);
}

}  // namespace tenon::pjrt
