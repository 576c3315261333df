// The state of a wave, and of the workgroup that it belongs to.
#pragma once

#include <algorithm>
#include <vector>

#include "address_space.h"
#include "basics.h"

namespace isa {

// Scalar registers with names, by their numbers in the encoding.
constexpr int kFlatScratch = 102, kVcc = 106, kM0 = 124, kExec = 126;
constexpr int kScalarRegisters = 128, kVectorRegisters = 512;
constexpr int kMaxWaves = 16;

// Where flat addresses reach LDS and scratch.
constexpr u64 kSharedAperture = u64{1} << 48, kPrivateAperture = u64{2} << 48;

// Bits of the MODE register.
constexpr u32 kRoundingBits = 0xf, kReadsSubnormals = 1 << 4, kWritesSubnormals = 1 << 5;
constexpr u32 kClampsNan = 1 << 8, kIeee = 1 << 9, kSaturates = 1 << 23;

struct Operand {
  enum Kind : u8 { kOff, kConstant, kScalar, kVector };
  Kind kind = kOff;
  u8 count = 0;
  u16 index = 0;  // Accumulators follow the other vector registers, as in the hardware.
  u64 value = 0;

  // Numbers scalar and vector registers in one sequence.
  int Id() const { return kind == kVector ? kScalarRegisters + index : index; }
};

// vmcnt counts the first kind, and lgkmcnt the other two. Scalar loads finish in any order.
enum Queue : u8 { kVectorMemory, kLds, kScalarMemory, kQueues };

// Accesses take effect at once. This records which of them the program has yet to wait for.
class Waits {
 public:
  // Returns the access's place in its queue.
  u64 Issue(Queue queue, const Operand& result = {}) {
    const u64 ticket = ++issued_[queue];
    std::fill_n(&loads_[result.Id()], result.count, Load{ticket, queue});
    if (result.count != 0) last_load_[queue] = ticket;
    // A wave stalls when a counter is full.
    if (queue != kScalarMemory) Await(queue, queue == kLds ? 15 : 63);
    return ticket;
  }

  void Await(Queue queue, u64 left) {
    if (issued_[queue] - done_[queue] > left) done_[queue] = issued_[queue] - left;
    loading_ = last_load_[0] > done_[0] || last_load_[1] > done_[1] || last_load_[2] > done_[2];
  }

  void IssueScalarLoad(const Operand& result) {
    Issue(kScalarMemory, result);
    loading_ = true;
  }

  void AwaitAll() {
    for (const Queue queue : {kVectorMemory, kLds, kScalarMemory}) Await(queue, 0);
  }

  // At a barrier. LDS serves all waves in one order, so its own writes need no wait.
  void Publish() { published_ = {done_[kVectorMemory], issued_[kLds]}; }

  bool loading() const { return loading_; }
  bool Done(Queue queue, u64 ticket) const { return ticket <= done_[queue]; }
  bool Published(Queue queue, u64 ticket) const { return ticket <= published_[queue]; }

  // The queue whose load is still to write this register, or kQueues.
  Queue Awaited(int id) const {
    return Done(loads_[id].queue, loads_[id].ticket) ? kQueues : loads_[id].queue;
  }

 private:
  struct Load {
    u64 ticket;
    Queue queue;
  };

  bool loading_ = false;
  std::array<u64, kQueues> issued_{}, done_{}, last_load_{}, published_{};
  std::array<Load, kScalarRegisters + kVectorRegisters> loads_{};
};

struct Workgroup;

struct Wave {
  enum State : u8 { kRunning, kSleeping, kAtBarrier, kEnded };

  std::array<Lanes, kVectorRegisters> v;
  std::array<u32, kScalarRegisters> s;
  u64 pc;
  u32 mode;
  bool scc;
  bool indexing;  // Between s_set_gpr_idx_on and _off.
  State state;
  u8 number;
  Workgroup* group;
  Waits waits;
  std::vector<u8> scratch;

  u64 Pair(int index) const { return Read<u64>(&s[index]); }
  void SetPair(int index, u64 value) { Write(&s[index], value); }
  u64 exec() const { return Pair(kExec); }

  u64 Get(const Operand& from) const {
    if (from.kind != Operand::kScalar) return from.value;
    return from.count == 1 ? s[from.index] : Pair(from.index);
  }

  void Set(const Operand& to, u64 value) {
    if (to.count == 1) s[to.index] = value;
    if (to.count == 2) SetPair(to.index, value);
  }

  void SetMode(u32 value) {
    if ((value & kRoundingBits) != 0) throw Fault("only rounding to nearest is emulated");
    mode = value;
  }

  u8* Scratch(int lane, u32 address, u32 bytes);
};

// A workgroup's LDS. It knows who last touched each word, and so finds missing waits and barriers.
class Lds {
 public:
  void Reset(u32 size, bool finds_races);
  void PassBarrier() { ++epoch_; }

  u8* At(u32 address, u32 bytes);
  const u8* Load(const Wave& wave, u32 address, u32 bytes);
  void Store(const Wave& wave, u32 address, const u8* from, u32 bytes, Queue queue, u64 ticket);

 private:
  struct Word {
    u64 ticket : 56 = 0;
    Queue queue : 8 = kLds;
    u32 read_in = 0;
    u8 writer = 0, written = 0, reader = 0, read = 0;  // Waves, and masks of bytes.
  };

  void CheckWritten(const Wave& wave, const Word& word, u32 address) const;

  std::vector<u8> bytes_;
  std::vector<Word> words_;
  u32 epoch_ = 0;
  bool finds_races_ = true;
};

struct Workgroup {
  std::array<Wave, kMaxWaves> waves;
  Lds lds;
  int device;
  int vector_registers;
  u32 scratch_bytes;  // Of each lane.
  Region recent;

  u8* Global(u64 address, u32 bytes, bool writes) {
    if (!recent.Holds(address, bytes) || (writes && !recent.writable)) Find(address, bytes, writes);
    return recent.At(address);
  }

 private:
  void Find(u64 address, u32 bytes, bool writes);
};

}  // namespace isa
