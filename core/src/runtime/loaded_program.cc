#include "runtime/loaded_program.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory_resource>
#include <utility>

#include "base/error.h"
#include "base/thread_id.h"
#include "runtime/builtin_handlers.h"
#include "runtime/call_queue.h"
#include "runtime/library_collectives.h"
#include "runtime/recorder.h"

namespace tenon {

// Walks the steps of one run.
class LoadedProgram::StepRunner {
 public:
  // `awaited` has the events that the run depends on, and gains and loses some as it goes.
  StepRunner(const LoadedProgram& loaded, const Device::Lease& lease, const RunOptions& options,
             std::span<std::byte* const> bases, std::span<void*> step_arguments,
             std::vector<EventPtr>& awaited)
      : loaded_(loaded),
        lease_(lease),
        stream_(lease.stream()),
        awaited_(awaited),
        options_(options),
        bases_(bases),
        arguments_(step_arguments),
        stop_(options.stop != nullptr ? options.stop : &kNeverStop),
        library_(options.seat, loaded.device_, lease, stop_) {}

  // Returns once the steps have finished, and throws if they failed.
  void RunSetup() {
    Run(loaded_.executable_->program.setup());
    AwaitDependencies();
    stream_.Synchronize();
  }

  void RunProgram() {
    RunAndRecord();
    if (library_.verdict() != nullptr) awaited_.push_back(library_.verdict());
  }

 private:
  void RunAndRecord() {
    const Program& program = loaded_.executable_->program;
    // A run that was queued was called before the recording opened.
    if (!Recording::AnyOpen() || options_.is_prepared) return Run(program.main());
    RunRecord record;
    record.executable = loaded_.executable_;
    record.device = loaded_.device_.ordinal();
    record.thread = ThreadId();
    record.totals.resize(program.step_count);
    record.keeps_spans = Recording::AnyTrace();
    stream_.Synchronize();
    record.start = WallClock();
    record_ = &record;
    Run(program.main());
    record_ = nullptr;
    record.end = WallClock();
    Recording::Submit(std::move(record));
  }

  static constexpr int32_t kNeverStop = 0;
  static constexpr size_t kStepsPerMark = 1024;
  static constexpr size_t kMarksAhead = 4;

  // A kernel that was stopped leaves wrong values, which nothing outside the run may see.
  void FailIfStopped() const {
    if (__atomic_load_n(stop_, __ATOMIC_RELAXED) != 0) FailInterrupted();
  }

  void AwaitUnlessStopped(const EventPtr& event) const {
    if (!WaitUnlessStopped(event, stop_)) FailInterrupted();
    Await(event);
  }

  // Bounds the driver's queue in a long loop. The device has thousands of steps in hand whenever
  // the host waits here, so it never waits for the host.
  void CountSubmission() {
    if (++submissions_ % kStepsPerMark != 0 || loaded_.device_.is_synchronous()) return;
    awaited_.push_back(lease_.Mark());
    if (++marks_ <= kMarksAhead) return;
    const auto oldest = awaited_.end() - static_cast<ptrdiff_t>(marks_--);
    AwaitUnlessStopped(*oldest);
    awaited_.erase(oldest);
  }

  // The host must not act on what failed work left behind: it could loop for ever, or call back.
  void AwaitDependencies() {
    AwaitEarlierWork();
    if (library_.verdict() != nullptr) AwaitUnlessStopped(library_.verdict());
  }

  void AwaitEarlierWork() {
    for (const EventPtr& event : awaited_) AwaitUnlessStopped(event);
    awaited_.clear();
    marks_ = submissions_ = 0;
  }

  void RunTimed(std::span<const Step> steps) {
    stream_.Synchronize();
    int64_t start = WallClock();
    for (const Step& step : steps) {
      std::visit([this](const auto& what) { Run(what); }, step.what);
      stream_.Synchronize();
      const int64_t end = WallClock();
      record_->Add({step.number, std::exchange(start, end), end});
    }
    FailIfStopped();
  }

  void Run(std::span<const Step> steps) {
    if (record_ != nullptr && record_->Enter(steps)) return RunTimed(steps);
    for (size_t i = 0; i < steps.size(); ++i) {
      const Step& step = steps[i];
      const LaunchGraph* graph = loaded_.graphs_.StartingAt(step);
      if (graph != nullptr) {
        Run(*graph);
        i += graph->steps - 1;
        continue;
      }
      std::visit([this](const auto& what) { Run(what); }, step.what);
    }
    FailIfStopped();
  }

  std::byte* At(SlotIndex slot) const {
    const Address& address = loaded_.addresses_[slot];
    return bases_[address.base] + address.offset;
  }

  template <typename T>
  T Fetch(SlotIndex slot) {
    AwaitDependencies();
    T value{};
    if (loaded_.device_.has_host_memory()) {
      stream_.Synchronize();
      std::memcpy(&value, At(slot), sizeof value);
    } else {
      HostCopies copies(stream_);
      copies.ToHost(&value, At(slot), sizeof value);
      copies.Wait();
    }
    return value;
  }

  void Run(const Launch& launch) {
    size_t count = 0;
    for (const SlotIndex slot : launch.arguments) arguments_[count++] = At(slot);
    TenonLaunch request = DriverLaunch(launch, loaded_.kernels_);
    request.arguments = arguments_.data();
    request.stop = KernelStop();
    stream_.Launch(request);
    CountSubmission();
  }

  void Run(const LaunchGraph& graph) {
    size_t count = 0;
    for (const SlotIndex slot : graph.arguments) arguments_[count++] = At(slot);
    const auto launch = stream_.device()->driver().graph_launch;
    stream_.Use([&](TenonStream* stream) {
      return launch(stream, graph.handle.get(), arguments_.data(), KernelStop());
    });
    for (size_t i = 0; i < graph.steps; ++i) CountSubmission();
  }

  // An asynchronous kernel that stopped after `Run` had returned would go unnoticed.
  const volatile int32_t* KernelStop() const {
    return loaded_.device_.is_synchronous() ? stop_ : &kNeverStop;
  }

  void Run(const Copy& copy) {
    if (copy.source == copy.target) return;
    stream_.Copy(TENON_COPY_ON_DEVICE, At(copy.target), At(copy.source),
                 loaded_.executable_->program.slots[copy.source].size);
    CountSubmission();
  }

  void Run(const Repeat& loop) {
    for (uint64_t i = 0; i < loop.count; ++i) Run(loop.body);
  }

  void Run(const While& loop) {
    for (Run(loop.condition); Fetch<uint8_t>(loop.predicate) != 0; Run(loop.condition)) {
      Run(loop.body);
    }
  }

  void Run(const Branch& branch) {
    // Read as unsigned, a negative selector is out of range too.
    const size_t selector = Fetch<uint32_t>(branch.selector);
    Run(branch.branches[std::min(selector, branch.branches.size() - 1)]);
  }

  void Run(const CustomCall& call) {
    static std::atomic<int64_t> last_run_id = 0;
    FailIfStopped();
    size_t count = 0;
    for (const Operand& operand : call.operands) arguments_[count++] = At(operand.slot);
    for (const Operand& result : call.results) arguments_[count++] = At(result.slot);
    const Device& device = loaded_.device_;
    const auto& bound = loaded_.calls_[call.index];
    if (const auto* collective = std::get_if<Collective>(&bound)) {
      if (collective->kind() != Collective::Kind::kRank) {
        // Other devices must not be sent what failed work left behind. Marks can wait.
        if (awaited_.size() > marks_) AwaitEarlierWork();
        if (library_.Queue(*collective, arguments_.first(count))) return CountSubmission();
        AwaitDependencies();
      }
      collective->Run(options_.seat, lease_, arguments_.first(count), stop_);
      return;
    }
    AwaitDependencies();
    if (run_id_ == 0) run_id_ = ++last_run_id;
    std::optional<CallbackScope> in_callback;
    if (std::get<0>(bound)->calls_host()) in_callback.emplace();
    std::get<0>(bound)->Run(*device.hardware(), stream_, arguments_.first(count),
                            {.user_data = options_.user_data,
                             .callback_table = options_.callback_table,
                             .run_id = run_id_,
                             .device_ordinal = device.ordinal()});
  }

  const LoadedProgram& loaded_;
  const Device::Lease& lease_;
  Stream& stream_;
  std::vector<EventPtr>& awaited_;  // the last `marks_` are marks, the oldest first
  const RunOptions& options_;
  std::span<std::byte* const> bases_;
  std::span<void*> arguments_;
  const volatile int32_t* stop_;
  LibraryCollectives library_;
  size_t submissions_ = 0;
  size_t marks_ = 0;
  int64_t run_id_ = 0;
  RunRecord* record_ = nullptr;
};

LoadedProgram::LoadedProgram(std::shared_ptr<const Executable> executable, Device& device,
                             Host& host)
    : executable_(std::move(executable)), device_(device) {
  const Program& program = executable_->program;
  if (!program.kernels.empty()) {
    module_.emplace(device.hardware(), program.objects);
    for (const std::string_view name : program.kernels) kernels_.push_back(module_->Kernel(name));
  }
  PlaceSlots();
  graphs_ = LaunchGraphs(*executable_, *device.hardware(), kernels_);
  widest_step_ = graphs_.most_arguments();
  donates_ = std::ranges::any_of(program.parameters, &Parameter::donated);
  ForEach<Launch>(program.steps, [&](const Launch& launch) {
    widest_step_ = std::max(widest_step_, launch.arguments.size());
  });
  ForEach<CustomCall>(program.steps, [&](const CustomCall& call) {
    widest_step_ = std::max(widest_step_, call.operands.size() + call.results.size());
    if (call.is_collective()) {
      calls_.emplace_back(Collective(call, program.devices()));
    } else {
      const ffi::Handler handler = ResolveHandler(call.target, host);
      calls_.emplace_back(std::make_unique<BoundCall>(call, handler, device.ordinal()));
      has_effects_ = true;
      calls_host_ = calls_host_ || handler.calls_host;
    }
  });
}

LoadedProgram::~LoadedProgram() {
  if (!pack_slots_.empty()) device_.pack_caches().Forget(this);
}

void LoadedProgram::PlaceSlots() {
  const Program& program = executable_->program;
  size_t constant_bytes = 0;
  for (size_t i = 0; i < program.slots.size(); ++i) {
    const Place& place = executable_->plan.places[i];
    const Slot& slot = program.slots[i];
    Address address{kArenaBase, place.offset};
    if (slot.size == 0 && !device_.has_host_memory()) {
      // An empty array has no device memory, and a driver may reject a pointer to other memory.
      address = {kNullBase, 0};
    } else if (place.kind == Place::Kind::kParameter) {
      address = {kFirstParameterBase + place.index, 0};
    } else if (place.kind == Place::Kind::kOutput) {
      address = {kFirstParameterBase + program.parameters.size() + place.index, 0};
    } else if (place.kind == Place::Kind::kSetup || place.kind == Place::Kind::kKept) {
      address.base = place.kind == Place::Kind::kSetup ? kSetupBase : kKeptBase;
    } else if (slot.packs && slot.constant && device_.has_host_memory() &&
               device_.is_synchronous()) {
      const size_t before = program.parameters.size() + program.outputs.size() + pack_slots_.size();
      address = {kFirstParameterBase + before, 0};
      pack_slots_.emplace_back(&*slot.packs, slot.constant->data() - program.encoded.data());
    } else if (slot.constant && device_.has_host_memory()) {
      address = {kConstantBase,
                 static_cast<size_t>(slot.constant->data() - program.encoded.data())};
    } else if (slot.constant) {
      address = {kConstantBase, constant_bytes};
      constant_bytes += AlignUp(slot.size);
    }
    addresses_.push_back(address);
  }
  if (device_.has_host_memory()) {
    constants_ = std::make_shared<Storage>(program.encoded.data(), program.encoded.size(), nullptr);
  } else {
    UploadConstants(constant_bytes);
  }
}

void LoadedProgram::UploadConstants(size_t size) {
  const std::vector<Slot>& slots = executable_->program.slots;
  constants_ = device_.Allocate(size);
  if (size == 0) return;
  Device::Lease lease(device_);
  HostCopies copies(lease.upload_stream());
  for (size_t i = 0; i < slots.size(); ++i) {
    if (const auto& constant = slots[i].constant) {
      copies.ToDevice(constants_->data() + addresses_[i].offset, constant->data(),
                      constant->size());
    }
  }
  copies.Wait();
  lease.Finish({});
}

void LoadedProgram::CheckArguments(std::span<Buffer* const> arguments,
                                   const RunOptions& options) const {
  const Program& program = executable_->program;
  if (arguments.size() != program.parameters.size()) {
    Fail(Code::kInvalidArgument, "Execution supplied ", arguments.size(), " arguments, but ",
         program.name, " takes ", program.parameters.size(), ".");
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Buffer* buffer = arguments[i];
    const ArrayType& expected = program.parameters[i].type;
    if (buffer == nullptr) Fail(Code::kInvalidArgument, "Argument ", i, " is null.");
    if (&buffer->device() != &device_) {
      Fail(Code::kInvalidArgument, "Argument ", i, " is not on device ", device_.ordinal(),
           ", where ", program.name, " runs.");
    }
    // JAX passes an empty array for a token.
    if (expected.element().is_token() ? buffer->type().bytes() != 0 : buffer->type() != expected) {
      Fail(Code::kInvalidArgument, "Argument ", i, " of ", program.name, " is ",
           buffer->type().ToString(), ", but it was compiled for ", expected.ToString(), ".");
    }
  }
  if (donates_) CheckDonations(arguments, options);
}

void LoadedProgram::AwaitArguments(std::span<Buffer* const> arguments) const {
  if (!device_.is_synchronous()) return;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const EventPtr& ready = arguments[i]->ready();
    if (ready == nullptr) continue;
    // A token only gives an order. One failed callback must not silence all that follow.
    const Outcome& outcome = ready->Wait();
    if (outcome && !executable_->program.parameters[i].type.element().is_token()) {
      throw Error(*outcome);
    }
  }
}

void LoadedProgram::FailToStart(const Error& error) const {
  if (error.code() != Code::kResourceExhausted) throw Error(error);
  Fail(error.code(), error.what(), "\n", DescribeMemoryNeeds(*executable_));
}

void LoadedProgram::CheckDonations(std::span<Buffer* const> arguments,
                                   const RunOptions& options) const {
  std::array<std::byte, 1024> stack;
  std::pmr::monotonic_buffer_resource scratch(stack.data(), stack.size());
  std::pmr::vector<std::pair<const Buffer*, size_t>> sorted(arguments.size(), &scratch);
  for (size_t i = 0; i < arguments.size(); ++i) sorted[i] = {arguments[i], i};
  std::ranges::sort(sorted);
  const auto donated = [&](size_t i) {
    return executable_->program.parameters[i].donated && !options.Keeps(i);
  };
  for (size_t i = 1; i < sorted.size(); ++i) {
    if (sorted[i - 1].first != sorted[i].first) continue;
    const size_t first = sorted[i - 1].second;
    const size_t second = sorted[i].second;
    if (!donated(first) && !donated(second)) continue;
    Fail(Code::kInvalidArgument,
         donated(first) && donated(second) ? "Attempt to donate the same buffer twice"
                                           : "Attempt to both use and donate the same buffer",
         " in one call, as flattened arguments ", first, " and ", second, ".");
  }
}

EventPtr LoadedProgram::Run(std::span<Buffer* const> arguments, const RunOptions& options,
                            std::span<std::shared_ptr<Storage>> outputs) const {
  CheckArguments(arguments, options);
  AwaitArguments(arguments);
  device_.WaitForRoom(options.stop);
  bool started = false;
  try {
    return Submit(arguments, options, outputs, started);
  } catch (const Error& error) {
    if (started) throw;
    FailToStart(error);
  }
}

std::shared_ptr<Storage> LoadedProgram::FindPackCache(const PackCache& cache,
                                                      std::span<const ReadHold> arguments) const {
  std::array<std::byte, 256> stack;
  std::pmr::monotonic_buffer_resource scratch(stack.data(), stack.size());
  std::pmr::vector<uint64_t> versions(&scratch);
  for (const SlotIndex source : cache.sources) {
    const Place& place = executable_->plan.places[source];
    if (place.kind == Place::Kind::kParameter) {
      versions.push_back(arguments[place.index].storage()->Version());
    }
  }
  return device_.pack_caches().Find(this, cache, versions);
}

EventPtr LoadedProgram::Submit(std::span<Buffer* const> arguments, const RunOptions& options,
                               std::span<std::shared_ptr<Storage>> outputs, bool& started) const {
  const Program& program = executable_->program;
  const Plan& plan = executable_->plan;

  std::array<std::byte, 2048> stack;
  std::pmr::monotonic_buffer_resource scratch(stack.data(), stack.size());
  std::pmr::vector<ReadHold> holds(&scratch);
  holds.reserve(arguments.size());
  for (const Buffer* argument : arguments) holds.push_back(argument->Read());

  const size_t first_output_base = kFirstParameterBase + arguments.size();
  std::pmr::vector<std::byte*> bases(first_output_base + outputs.size(), &scratch);
  bases.reserve(bases.size() + pack_slots_.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const size_t size = program.slots[program.outputs[i].slot].size;
    if (size > 0 && plan.places[program.outputs[i].slot].kind != Place::Kind::kOutput) continue;
    if (!options.is_prepared) outputs[i] = device_.Allocate(size);
    bases[first_output_base + i] = outputs[i]->data();
  }

  // The memory that steps may overwrite, for each donated parameter.
  std::pmr::vector<std::shared_ptr<Storage>> writable(donates_ ? arguments.size() : 0, &scratch);
  std::pmr::vector<void*> step_arguments(widest_step_, &scratch);
  const bool needs_setup = program.setup_steps > 0 && !is_set_up_.load(std::memory_order_acquire);
  std::shared_ptr<Storage> setup_memory;
  std::shared_ptr<Storage> kept;
  if (needs_setup) {
    setup_memory = device_.Allocate(plan.setup_bytes);
    kept = device_.Allocate(plan.kept_bytes);
    bases[kSetupBase] = setup_memory->data();
  }
  if (program.setup_steps > 0) bases[kKeptBase] = (needs_setup ? kept : kept_)->data();
  Device::Lease lease(device_, plan.arena_bytes);
  bases[kArenaBase] = lease.arena();
  bases[kConstantBase] = constants_->data();
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::byte*& base = bases[kFirstParameterBase + i];
    base = holds[i].data();
    if (!program.parameters[i].donated) continue;
    if (options.is_prepared || (!options.Keeps(i) && arguments[i]->Donate())) {
      writable[i] = holds[i].storage();
      writable[i]->MarkOverwritten();
    } else {
      writable[i] = device_.Allocate(program.parameters[i].type.bytes());
      base = writable[i]->data();
      lease.stream().Copy(TENON_COPY_ON_DEVICE, base, holds[i].data(), writable[i]->size());
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] == nullptr) outputs[i] = writable[plan.places[program.outputs[i].slot].index];
  }

  std::pmr::vector<std::shared_ptr<Storage>> packed(&scratch);
  for (const auto& [cache, place] : pack_slots_) {
    const auto& memory = packed.emplace_back(FindPackCache(*cache, holds));
    bases.push_back(memory != nullptr ? memory->data() : constants_->data() + place);
  }

  InFlight work;
  if (!device_.is_synchronous()) {
    work.keep_alive.assign(outputs.begin(), outputs.end());
    work.keep_alive.insert(work.keep_alive.end(), writable.begin(), writable.end());
    work.keep_alive.push_back(shared_from_this());
    if (needs_setup) work.keep_alive.insert(work.keep_alive.end(), {setup_memory, kept});
    for (const ReadHold& hold : holds) work.keep_alive.push_back(hold.storage());
    for (const Buffer* argument : arguments) work.inputs.push_back(argument->ready());
  }

  started = true;
  try {
    StepRunner runner(*this, lease, options, bases, step_arguments, work.inputs);
    if (needs_setup) {
      runner.RunSetup();
      if (!is_kept_claimed_.exchange(true)) {
        kept_ = std::move(kept);
        is_set_up_.store(true, std::memory_order_release);
      }
    }
    runner.RunProgram();
  } catch (const Error& error) {
    // Whoever interrupts does not want to wait for what is already queued.
    if (error.code() == Code::kCancelled && !device_.is_synchronous()) {
      lease.Finish(std::move(work));
    }
    throw;
  }
  return lease.Finish(std::move(work));
}

}  // namespace tenon
