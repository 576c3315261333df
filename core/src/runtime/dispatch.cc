#include "runtime/dispatch.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "runtime/device_threads.h"
#include "runtime/interrupts.h"
#include "runtime/lending.h"
#include "runtime/peers.h"
#include "runtime/queued_run.h"
#include "runtime/recorder.h"

namespace tenon {
namespace {

// A queued call copies the arguments that NumPy could change. One that would spend more than this
// share of its time on that runs inline, unless the copy is as quick as the hand-over.
constexpr double kMaxCopyShare = 1.0 / 32;
constexpr double kCopiedBytesPerSecond = 5e9;
constexpr size_t kAlwaysCopiedBytes = size_t{256} << 10U;

void RunPart(CallPart& part, const RunOptions& options, RunScope::Task* task) {
  std::optional<RunScope> scope;
  if (part.program->has_effects()) scope.emplace(task);
  part.completion.results = part.program->Run(part.arguments, options, part.outputs);
  part.completion.effects = part.completion.results;
}

void RunNow(const ProgramCall& call) {
  RunScope::Task* const task = RunScope::CurrentTask();
  if (!call.is_team) return RunPart(call.parts[0], call.options, task);
  // So that wrong arguments for one device donate nothing on another.
  for (const CallPart& part : call.parts) {
    part.program->CheckArguments(part.arguments, call.options);
    part.program->AwaitArguments(part.arguments);
  }
  if (call.placement != nullptr) call.placement->peers->RequireIntact();
  Team team(call.parts.size());
  RunSideBySide(call.parts.size(), [&](size_t position) {
    CallPart& part = call.parts[position];
    RunOptions own = call.options;
    own.seat = {&team, part.rank, call.placement};
    const Outcome outcome = OutcomeOf([&] { RunPart(part, own, task); });
    team.Leave(outcome);
    if (outcome && call.placement != nullptr) call.placement->peers->Abandon(*outcome);
  });
  if (const Outcome& failure = team.failure()) throw Error(*failure);
}

void RunTimed(const ProgramCall& call, Pace& pace) {
  const Pace::Clock::time_point start = Pace::Clock::now();
  RunNow(call);
  pace.RecordRun(Pace::Clock::now() - start, call.parts[0].program->calls_host());
}

// A call on all its devices is one task, so collectives cannot meet in different orders.
class QueuedCall {
 public:
  QueuedCall(const ProgramCall& call, std::shared_ptr<Pace> pace, Client& client,
             std::unique_ptr<Caller> caller)
      : client_(client.shared_from_this()),
        pace_(std::move(pace)),
        caller_(std::move(caller)),
        user_data_(call.options.user_data.begin(), call.options.user_data.end()),
        callback_table_(call.options.callback_table),
        is_team_(call.is_team) {
    for (const CallPart& part : call.parts) {
      QueuedRun& run = runs_.emplace_back(*part.program, part.arguments);
      parts_.push_back({.program = part.program, .outputs = run.outputs(), .rank = part.rank});
    }
    for (size_t i = 0; i < runs_.size(); ++i) {
      runs_[i].Donate(call.parts[i].arguments, call.options);
      std::ranges::copy(runs_[i].outputs(), call.parts[i].outputs.begin());
    }
  }

  void Run(const volatile int32_t* stop) {
    if (caller_ == nullptr) return PrepareAndRun(stop);
    caller_->Impersonate([&] { PrepareAndRun(stop); });
  }

 private:
  void PrepareAndRun(const volatile int32_t* stop) {
    if (__atomic_load_n(stop, __ATOMIC_RELAXED) != 0) FailInterrupted();
    for (size_t i = 0; i < runs_.size(); ++i) {
      runs_[i].Prepare();
      parts_[i].arguments = runs_[i].arguments();
    }
    const RunOptions options{.user_data = user_data_,
                             .callback_table = callback_table_,
                             .stop = stop,
                             .is_prepared = true};
    RunTimed({.parts = parts_, .options = options, .is_team = is_team_}, *pace_);
  }

  std::shared_ptr<Client> client_;  // first, so that the devices go last
  std::shared_ptr<Pace> pace_;
  std::unique_ptr<Caller> caller_;
  std::vector<ffi::UserData> user_data_;
  int64_t callback_table_;
  bool is_team_;
  std::deque<QueuedRun> runs_;
  std::vector<CallPart> parts_;
};

// Overtaking a reader of a donated argument would take a copy.
bool DonatesWhatIsStillRead(const CallPart& part) {
  const std::vector<Parameter>& parameters = part.program->executable().program.parameters;
  for (size_t i = 0; i < part.arguments.size(); ++i) {
    if (parameters[i].donated && part.arguments[i]->HasReaders()) return true;
  }
  return false;
}

// The queued work that the call must wait for. A short call overtakes what it has no part in.
std::vector<EventPtr> Prerequisites(const ProgramCall& call, bool is_long) {
  std::vector<EventPtr> events;
  const auto add = [&](const EventPtr& event) {
    if (IsPending(event) && (events.empty() || events.back() != event)) events.push_back(event);
  };
  for (const CallPart& part : call.parts) {
    const LoadedProgram& program = *part.program;
    program.CheckArguments(part.arguments, call.options);
    for (const Buffer* argument : part.arguments) add(argument->ready());
    const bool follows_lane = is_long || DonatesWhatIsStillRead(part);
    if (RunScope::IsOpen() || !(follows_lane || program.has_effects())) continue;
    add(EndOfLane(program.device(), /*effects_only=*/!follows_lane));
  }
  return events;
}

bool IsCheapToCopy(size_t bytes, const Pace& pace) {
  const double seconds = std::chrono::duration<double>(pace.expected()).count();
  return bytes <= kAlwaysCopiedBytes ||
         static_cast<double>(bytes) <= seconds * kMaxCopyShare * kCopiedBytesPerSecond;
}

// A program that may not fit must say so before it takes its donated arguments.
bool FitsEasily(const LoadedProgram& program) {
  const uint64_t limit = program.device().hardware()->info().memory_bytes;
  const MemoryUse use = MeasureMemory(program.executable());
  return limit == 0 || use.arena + use.outputs - use.aliased <= limit / 2;
}

// Returns false, and changes nothing, if the call must run on the calling thread.
bool TryToQueue(const ProgramCall& call, const std::shared_ptr<Pace>& pace, Client& client) {
  if (is_lending) return false;
  // Processes must agree on the order of collectives, and a recording shows each caller's runs.
  if (RunScope::IsOpen() || call.placement != nullptr || Recording::AnyOpen()) return false;
  const LoadedProgram& program = *call.parts[0].program;
  if (!FitsEasily(program)) return false;
  Work work{.is_long = pace->is_long(),
            .has_effects = program.has_effects(),
            .calls_host = program.calls_host(),
            .keeps_order = program.has_effects()};
  if (call.options.stop != nullptr) work.interrupts_before = InterruptCount();
  size_t exposed_bytes = 0;
  for (const CallPart& part : call.parts) {
    part.program->CheckArguments(part.arguments, call.options);
    work.keeps_order = work.keeps_order || DonatesWhatIsStillRead(part);
    work.lanes.push_back(&part.program->device());
    for (const Buffer* argument : part.arguments) {
      const size_t bytes = argument->type().bytes();
      const bool is_pending = IsPending(argument->ready());
      if (is_pending) work.inputs.push_back(argument->ready());
      // A result of this lane has no memory until its turn comes. Another lane may run far ahead.
      if (is_pending && IsInLane(argument->device(), argument->ready())) continue;
      if (argument->IsExposed()) {
        exposed_bytes += bytes;
      } else if (!argument->HasReaders()) {
        work.bytes += bytes;
      }
    }
  }
  if (!IsCheapToCopy(exposed_bytes, *pace)) return false;
  work.bytes += exposed_bytes;
  WaitForRoom(work, call.options.stop);

  std::unique_ptr<Caller> caller = work.calls_host ? client.host().CaptureCaller() : nullptr;
  if (work.calls_host && caller == nullptr) return false;
  work.run = [queued = std::make_shared<QueuedCall>(call, pace, client, std::move(caller))](
                 const volatile int32_t* stop) { queued->Run(stop); };
  const Completion completion = Enqueue(std::move(work));
  for (CallPart& part : call.parts) part.completion = completion;
  return true;
}

void WaitForTurn(const ProgramCall& call, const std::vector<EventPtr>& prerequisites) {
  std::ranges::for_each(prerequisites, AnnounceWait);
  for (const EventPtr& event : prerequisites) {
    if (WaitUnlessStopped(event, call.options.stop)) continue;
    // As when a run is interrupted, there are results for the error to go to.
    for (const CallPart& part : call.parts) {
      const std::vector<Output>& outputs = part.program->executable().program.outputs;
      for (size_t i = 0; i < outputs.size(); ++i) {
        part.outputs[i] = part.program->device().Defer(outputs[i].type->bytes());
      }
    }
    FailInterrupted();
  }
}

}  // namespace

void Dispatch(const ProgramCall& call, const std::shared_ptr<Pace>& pace, Client& client) {
  if (!client.queues_calls()) return RunNow(call);
  const bool is_long = pace->is_long();
  if (is_long) Pace::RecordCall();
  std::vector<EventPtr> prerequisites;
  if (AnyWorkQueued()) prerequisites = Prerequisites(call, is_long);
  const bool prefers_queue = !prerequisites.empty() || pace->gains_from_queueing();
  if (!prefers_queue || !TryToQueue(call, pace, client)) {
    WaitForTurn(call, prerequisites);
    RunTimed(call, *pace);
  }
  if (is_long) Pace::RecordReturn(pace, &call.parts[0].program->device());
}

}  // namespace tenon
