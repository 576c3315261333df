// Starts a kernel's waves as the hardware does, and runs them.
#include <xmmintrin.h>

#include "code_object.h"

namespace isa {
namespace {

// A NaN as a half, a brain float, a float and the top of a double.
constexpr u32 kPoison = 0x7ff77ff7;
constexpr u32 kDynamicStackBytes = 1024;
constexpr u64 kPacketBytes = 64;

// The calling thread may flush subnormals, or round another way.
class DefaultFloatMode {
 public:
  DefaultFloatMode() { _mm_setcsr(_MM_MASK_MASK); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
};

std::string RegisterName(int id, const RegisterBudget& budget) {
  if (id < kScalarRegisters) return "s" + std::to_string(id);
  id -= kScalarRegisters;
  if (id < budget.first_accumulator) return "v" + std::to_string(id);
  return "a" + std::to_string(id - budget.first_accumulator);
}

u64 HiddenArgument(std::string_view kind, const Launch& launch) {
  if (RemovePrefix(kind, "hidden_block_count_")) return launch.groups.at(kind.at(0) - 'x');
  if (RemovePrefix(kind, "hidden_group_size_")) return launch.threads.at(kind.at(0) - 'x');
  if (kind == "hidden_dynamic_lds_size") return launch.dynamic_lds_bytes;
  return kind == "hidden_grid_dims" ? 3 : 0;
}

class Dispatch {
 public:
  Dispatch(Kernel& kernel, const Launch& launch, Workgroup& group)
      : kernel_(kernel),
        descriptor_(kernel.descriptor),
        launch_(launch),
        group_(group),
        threads_(launch.threads[0] * launch.threads[1] * launch.threads[2]),
        waves_(group.waves.data(), (threads_ + kLanes - 1) / kLanes),
        arguments_(RoundUp(std::max<u64>(kernel.argument_bytes, launch.arguments.size()), 64),
                   kernel.object.device),
        packet_(kPacketBytes, kernel.object.device) {
    group.device = kernel.object.device;
    group.vector_registers = kernel.budget.vectors;
    group.scratch_bytes =
        descriptor_.scratch_bytes + Field(descriptor_.properties, 11, 1) * kDynamicStackBytes;
    if (Field(descriptor_.resources2, 0, 1) == 0) group.scratch_bytes = 0;
    group.recent = {};
    WriteArguments();
    WritePacket();
    ChooseUserRegisters();
    NumberThreads();
  }

  void RunGroup(const std::array<u32, 3>& id) {
    group_.lds.Reset(descriptor_.lds_bytes + launch_.dynamic_lds_bytes, launch_.finds_races);
    for (Wave& wave : group_.waves) {
      wave.waits.AwaitAll();
      wave.waits.Publish();
    }
    for (Wave& wave : waves_) Start(wave, id);
    const auto any = [&](Wave::State state) {
      return std::ranges::any_of(waves_, [&](const Wave& wave) { return wave.state == state; });
    };
    do {
      const bool passes_barrier = !any(Wave::kSleeping);
      if (passes_barrier) {
        group_.lds.PassBarrier();
        for (Wave& wave : waves_) wave.waits.Publish();
      }
      for (Wave& wave : waves_) {
        if (wave.state == Wave::kSleeping || (passes_barrier && wave.state == Wave::kAtBarrier)) {
          Resume(wave, id);
        }
      }
    } while (any(Wave::kAtBarrier) || any(Wave::kSleeping));
  }

 private:
  void WriteArguments() {
    std::ranges::copy(launch_.arguments, arguments_->bytes);
    for (const Argument& argument : kernel_.arguments) {
      if (!argument.hidden()) continue;
      const u64 value = HiddenArgument(argument.kind, launch_);
      std::memcpy(arguments_->bytes + argument.offset, &value, std::min<u64>(argument.size, 8));
    }
    arguments_->writable = false;
  }

  // HSA's kernel dispatch packet.
  void WritePacket() {
    u8* packet = packet_->bytes;
    Write<u16>(packet + 2, 3);
    for (int axis = 0; axis < 3; ++axis) {
      Write<u16>(packet + 4 + axis * 2, launch_.threads[axis]);
      Write<u32>(packet + 12 + axis * 4, launch_.threads[axis] * launch_.groups[axis]);
    }
    Write<u16>(packet + 10, 0);
    Write<u32>(packet + 24, descriptor_.scratch_bytes);
    Write<u32>(packet + 28, descriptor_.lds_bytes + launch_.dynamic_lds_bytes);
    Write<u64>(packet + 40, arguments_->address);
    packet_->writable = false;
  }

  void ChooseUserRegisters() {
    const auto add = [&](int property, int words, u64 value) {
      if (Field(descriptor_.properties, property, 1) == 0) return;
      for (int word = 0; word < words; ++word) user_.push_back(value >> word % 2 * 32);
    };
    constexpr u64 kNothing = u64{kPoison} << 32 | kPoison;
    add(0, 4, kNothing);  // The scratch buffer, which these chips do not use.
    add(1, 2, packet_->address);
    add(2, 2, kNothing);  // The queue.
    add(3, 2, arguments_->address);
    add(4, 2, 0);         // The dispatch's number.
    add(5, 2, kNothing);  // Flat scratch, which these chips set up themselves.
    add(6, 1, descriptor_.scratch_bytes);
    const u32 preloaded = Field(descriptor_.preload, 0, 7),
              first = Field(descriptor_.preload, 7, 9);
    const u32 count = Field(descriptor_.resources2, 1, 5);
    if (user_.size() + preloaded > count || u64{first + preloaded} * 4 > arguments_->size) {
      throw Fault("kernel " + kernel_.name + ": its descriptor's user SGPRs do not add up");
    }
    for (u32 word = first; word < first + preloaded; ++word) {
      user_.push_back(Read<u32>(arguments_->bytes + word * 4));
    }
    user_.resize(count, kPoison);
    // Firmware that preloads skips the code that would load the same arguments.
    entry_ = kernel_.entry + (preloaded != 0 ? 256 : 0);
  }

  void NumberThreads() {
    const u32 axes = Field(descriptor_.resources2, 11, 2);
    const auto [width, height, depth] = launch_.threads;
    for (u32 thread = 0; thread < waves_.size() * kLanes; ++thread) {
      const u32 y = axes >= 1 ? thread / width % height : 0;
      const u32 z = axes >= 2 ? thread / width / height : 0;
      ids_[thread / kLanes][thread % kLanes] =
          thread < threads_ ? thread % width | y << 10 | z << 20 : kPoison;
    }
  }

  void Start(Wave& wave, const std::array<u32, 3>& id) {
    wave.number = &wave - waves_.data();
    wave.group = &group_;
    wave.pc = entry_;
    wave.state = Wave::kAtBarrier;
    wave.scc = wave.indexing = false;
    const u32 resources = descriptor_.resources1;
    wave.SetMode(Field(resources, 12, 8) | Field(resources, 21, 1) * kClampsNan |
                 Field(resources, 23, 1) * kIeee | Field(resources, 26, 1) * kSaturates);
    wave.scratch.assign(u64{group_.scratch_bytes} * kLanes, 0xff);
    wave.v[0] = ids_[wave.number];
    for (int at = 1; at < kernel_.budget.vectors; ++at) wave.v[at].fill(kPoison);
    wave.s.fill(kPoison);
    auto next = std::ranges::copy(user_, wave.s.begin()).out;
    for (int axis = 0; axis < 3; ++axis) {
      if (Field(descriptor_.resources2, 7 + axis, 1) != 0) *next++ = id[axis];
    }
    const u32 left = threads_ - wave.number * kLanes;
    wave.SetPair(kExec, left >= kLanes ? kAllLanes : (u64{1} << left) - 1);
  }

  void CheckWaited(const Wave& wave, const Instruction& instruction) const {
    for (const Use& use : instruction.uses) {
      for (int id = use.first; id < use.first + use.count; ++id) {
        const Queue queue = wave.waits.Awaited(id);
        if (queue == kQueues || queue == use.follows) continue;
        throw Fault(RegisterName(id, kernel_.budget) + " is used before the s_waitcnt " +
                    (queue == kVectorMemory ? "vmcnt" : "lgkmcnt") + " of the load into it");
      }
    }
  }

  void Resume(Wave& wave, const std::array<u32, 3>& id) {
    u64 address = wave.pc;
    try {
      wave.state = Wave::kRunning;
      for (Instruction* instruction = &kernel_.At(address);;) {
        if (wave.waits.loading()) CheckWaited(wave, *instruction);
        const u64 next = wave.pc = address + instruction->size;
        instruction->run(wave);
        if (wave.state != Wave::kRunning) break;
        address = wave.pc;
        Instruction*& successor = instruction->successors[address == next ? 0 : 1];
        if (successor == nullptr || successor->address != address) successor = &kernel_.At(address);
        instruction = successor;
      }
    } catch (const Fault& fault) {
      throw Fault(kernel_.Describe(address) + ", workgroup (" + std::to_string(id[0]) + ", " +
                  std::to_string(id[1]) + ", " + std::to_string(id[2]) + "), wave " +
                  std::to_string(wave.number) + ": " + fault.what());
    }
    if (wave.state == Wave::kEnded) wave.waits.AwaitAll();
  }

  Kernel& kernel_;
  const Descriptor& descriptor_;
  const Launch& launch_;
  Workgroup& group_;
  u32 threads_;
  std::span<Wave> waves_;
  Allocation arguments_, packet_;
  std::vector<u32> user_;
  std::array<Lanes, kMaxWaves> ids_;
  u64 entry_ = 0;
};

}  // namespace

void Run(Kernel& kernel, const Launch& launch) {
  static auto* const group = new Workgroup;  // Too large to make for each launch.
  const DefaultFloatMode float_mode;
  Dispatch dispatch(kernel, launch, *group);
  for (u32 z = 0; z < launch.groups[2]; ++z) {
    for (u32 y = 0; y < launch.groups[1]; ++y) {
      for (u32 x = 0; x < launch.groups[0]; ++x) dispatch.RunGroup({x, y, z});
    }
  }
}

}  // namespace isa
