#ifndef TENON_RUNTIME_LOADED_PROGRAM_H_
#define TENON_RUNTIME_LOADED_PROGRAM_H_

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "cache/executable.h"
#include "runtime/buffer.h"
#include "runtime/collective.h"
#include "runtime/custom_call.h"
#include "runtime/device.h"
#include "runtime/host.h"
#include "runtime/launch_graphs.h"

namespace tenon {

struct RunOptions {
  std::span<const int64_t> keep_arguments;  // not to be donated after all
  std::span<const ffi::UserData> user_data;
  // The host's number for the program's callbacks, if they do not come as user data.
  int64_t callback_table = 0;
  // Turns nonzero to end the run early. May be null.
  const volatile int32_t* stop = nullptr;
  Seat seat{};
  // The outputs have their memory already, and the steps may overwrite every donated argument.
  bool is_prepared = false;

  bool Keeps(size_t argument) const {
    return std::ranges::find(keep_arguments, static_cast<int64_t>(argument)) !=
           keep_arguments.end();
  }
};

// An executable whose code, constants and handlers are ready on one device. Thread-safe.
class LoadedProgram : public std::enable_shared_from_this<LoadedProgram> {
 public:
  LoadedProgram(std::shared_ptr<const Executable> executable, Device& device, Host& host);
  LoadedProgram(const LoadedProgram&) = delete;
  LoadedProgram& operator=(const LoadedProgram&) = delete;
  ~LoadedProgram();

  // Submits the steps on the calling thread, and puts each output's memory in `outputs`, which
  // starts empty. Arguments are donated only after all have been checked.
  EventPtr Run(std::span<Buffer* const> arguments, const RunOptions& options,
               std::span<std::shared_ptr<Storage>> outputs) const;
  // Between them, these throw what `Run` would throw for these arguments before it starts.
  void CheckArguments(std::span<Buffer* const> arguments, const RunOptions& options) const;
  void AwaitArguments(std::span<Buffer* const> arguments) const;
  // Throws `error`. If memory ran out, it adds what the program needs.
  [[noreturn]] void FailToStart(const Error& error) const;

  const Executable& executable() const { return *executable_; }
  Device& device() const { return device_; }
  // Whether it has a handler, which might do anything, and whether one has `calls_host`.
  bool has_effects() const { return has_effects_; }
  bool calls_host() const { return calls_host_; }

 private:
  class StepRunner;

  // A slot's address is `bases[base] + offset`, so a run sets only a few bases.
  struct Address {
    size_t base = 0;
    size_t offset = 0;
  };
  static constexpr size_t kArenaBase = 0;
  static constexpr size_t kConstantBase = 1;
  static constexpr size_t kNullBase = 2;
  static constexpr size_t kSetupBase = 3;
  static constexpr size_t kKeptBase = 4;
  static constexpr size_t kFirstParameterBase = 5;

  EventPtr Submit(std::span<Buffer* const> arguments, const RunOptions& options,
                  std::span<std::shared_ptr<Storage>> outputs, bool& started) const;
  std::shared_ptr<Storage> FindPackCache(const PackCache& cache,
                                         std::span<const ReadHold> arguments) const;
  void PlaceSlots();
  void UploadConstants(size_t size);
  void CheckDonations(std::span<Buffer* const> arguments, const RunOptions& options) const;

  std::shared_ptr<const Executable> executable_;
  Device& device_;
  std::optional<Module> module_;
  std::vector<TenonKernel*> kernels_;
  LaunchGraphs graphs_;
  std::shared_ptr<Storage> constants_;
  // What the setup steps computed. Runs that start before the first has finished them each have
  // their own, so none waits for another, even in a callback or after `fork`.
  mutable std::shared_ptr<Storage> kept_;
  mutable std::atomic<bool> is_kept_claimed_ = false;
  mutable std::atomic<bool> is_set_up_ = false;
  std::vector<Address> addresses_;
  // Each with the place of its slot's constant. Their bases follow the outputs'.
  std::vector<std::pair<const PackCache*, std::ptrdiff_t>> pack_slots_;
  std::vector<std::variant<std::unique_ptr<BoundCall>, Collective>> calls_;
  size_t widest_step_ = 0;
  bool donates_ = false;
  bool has_effects_ = false;
  bool calls_host_ = false;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_LOADED_PROGRAM_H_
