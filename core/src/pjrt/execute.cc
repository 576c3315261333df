// Running a loaded executable, on one device or on several.
#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <memory_resource>

#include "pjrt/loaded_executable.h"
#include "runtime/device_threads.h"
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

  void Check(const RunOptions& options) const { program_->CheckArguments(arguments_, options); }
  void Run(const RunOptions& options) { done_ = program_->Run(arguments_, options, results_); }
  bool has_started() const { return std::ranges::find(results_, nullptr) == results_.end(); }

  void FailResults(const Error& error) {
    done_ = std::make_shared<Event>();
    done_->Complete(error);
  }

  void MakeResults() {
    // An argument is donated along with its copy.
    for (size_t i = 0; !copies_.empty() && i < arguments_.size(); ++i) {
      if (arguments_[i]->IsDeleted()) given_[i]->buffer.Donate();
    }
    made_.reserve(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      made_.push_back(NewResult(device_, outputs_[i], {std::move(results_[i]), done_}));
    }
  }

  void HandOver(PJRT_LoadedExecutable_Execute_Args& args, size_t position) {
    for (size_t i = 0; i < made_.size(); ++i) args.output_lists[position][i] = made_[i].release();
    if (args.device_complete_events != nullptr) {
      args.device_complete_events[position] = NewEvent(done_);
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
  EventPtr done_;
};

// An interrupt fails the results, not the call. So Python raises KeyboardInterrupt alone, as soon
// as the call returns.
template <typename Runs, typename Body>
void Finish(PJRT_LoadedExecutable_Execute_Args& args, Runs& runs, const Body& run_all) {
  RunOptions options = ReadRunOptions(*args.executable, args.options);
  {
    Host& host = args.executable->client->client->host();
    const InterruptScope interrupts(host);
    options.stop = interrupts.flag();
    try {
      run_all(options);
    } catch (const Error& error) {
      host.SleepIfExiting();  // callbacks fail from then on
      const bool started = std::ranges::all_of(runs, &DeviceRun::has_started);
      if (error.code() != Code::kCancelled || !InterruptScope::Interrupted() || !started) throw;
      for (DeviceRun& run : runs) run.FailResults(error);
    }
  }
  for (DeviceRun& run : runs) run.MakeResults();
  for (size_t position = 0; DeviceRun& run : runs) run.HandOver(args, position++);
}

void RunAsTeam(const PJRT_LoadedExecutable& self, std::deque<DeviceRun>& runs,
               const RunOptions& options) {
  // So that wrong arguments for one device donate nothing on another.
  for (const DeviceRun& run : runs) run.Check(options);
  const Placement* const placement = self.placement ? &*self.placement : nullptr;
  if (placement != nullptr) placement->peers->RequireIntact();
  Team team(runs.size());
  RunSideBySide(runs.size(), [&](size_t position) {
    RunOptions own = options;
    own.seat = {&team, self.ranks[position], placement};
    Outcome outcome;
    try {
      runs[position].Run(own);
    } catch (const Error& error) {
      outcome = error;
    } catch (const std::exception& error) {
      outcome = Error(Code::kInternal, error.what());
    }
    team.Leave(outcome);
    if (outcome && placement != nullptr) placement->peers->Abandon(*outcome);
  });
  if (const Outcome& failure = team.failure()) throw Error(*failure);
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
    return Finish(args, runs, [&](const RunOptions& options) { runs[0].Run(options); });
  }
  std::deque<DeviceRun> runs;
  for (size_t i = 0; i < count; ++i) runs.emplace_back(self, *self.devices[i], given(i));
  Finish(args, runs, [&](const RunOptions& options) { RunAsTeam(self, runs, options); });
}

}  // namespace tenon::pjrt
