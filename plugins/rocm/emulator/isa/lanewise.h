// Vector operations as functions of one lane, and the table of them.
//
// Operands of 16 bits are widened to 32 before an operation and narrowed after it, and a packed
// instruction runs once for each half. So one function serves several instructions.
#pragma once

#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "basics.h"

namespace isa {

constexpr int kMaxSources = 4;

// What an operation may take as its last parameter, beside its operands.
struct Context {
  u32 immediate;
  u32 mode;
  Chip chip;
  u32 lane;
};

// A result with a carry, or another bit for a lane mask.
template <class T>
struct Flagged {
  T value;
  bool flag;
};

struct LaneArrays {
  std::array<const u32*, kMaxSources> low, high;
  u32 *result_low, *result_high, *flags;
  unsigned octets;  // The lanes above eight times this are all off.
  Context context;
};

using LaneLoop = void (*)(const LaneArrays&);

enum Trait : u32 {
  kKeepsOtherHalf = 1,   // Of a 16-bit result's register. The older instructions clear it.
  kReadsResult = 2,      // As its last source.
  kWritesFlags = 4,      // To its second operand.
  kReadsVcc = 8,         // As its last source.
  kOwnsOpSel = 16,       // It gets op_sel as its immediate.
  kSeesSubnormals = 32,  // Whatever the mode.
  kPacked = 64,
  kMixed = 128,  // op_sel_hi says which sources are halves.
  kWritesHighHalf = 256,
  kWritesExec = 512,
};

struct LaneOperation {
  std::string types;
  LaneLoop loop;
  u32 traits = 0;
  u32 immediate = 0;
};

// An integer operation that takes `clamp` has a second entry, whose name ends in "+clamp".
class LaneTable {
 public:
  // `forms` is such as "add_f32:fff add_f16:hhh". A name that starts with pk_ is packed.
  void Add(std::string_view forms, LaneLoop loop, u32 traits = 0, u32 immediate = 0);
  const LaneOperation* Find(const std::string& name) const;

 private:
  std::unordered_map<std::string, LaneOperation> operations_;
};

void AddIntegerOperations(LaneTable& table);
void AddFloatOperations(LaneTable& table);
void AddConversions(LaneTable& table);

namespace lanewise {

template <class T>
[[gnu::always_inline]] inline T Load(const LaneArrays& arrays, size_t source, size_t lane) {
  if constexpr (std::is_same_v<T, Context>) {
    return {arrays.context.immediate, arrays.context.mode, arrays.context.chip,
            static_cast<u32>(lane)};
  } else if constexpr (sizeof(T) == 8) {
    return std::bit_cast<T>(u64{arrays.high[source][lane]} << 32 | arrays.low[source][lane]);
  } else {
    return std::bit_cast<T>(arrays.low[source][lane]);
  }
}

template <class T>
[[gnu::always_inline]] inline void Store(const LaneArrays& arrays, size_t lane, T value) {
  if constexpr (std::is_same_v<T, bool>) {
    arrays.flags[lane] = value ? ~0U : 0;
  } else if constexpr (std::is_class_v<T>) {
    Store(arrays, lane, value.value);
    Store(arrays, lane, value.flag);
  } else if constexpr (sizeof(T) == 8) {
    arrays.result_low[lane] = std::bit_cast<u64>(value);
    arrays.result_high[lane] = std::bit_cast<u64>(value) >> 32;
  } else {
    arrays.result_low[lane] = std::bit_cast<u32>(value);
  }
}

template <class Function, class... Parameters, size_t... Sources>
[[gnu::always_inline]] inline void Loop(const LaneArrays arrays, std::index_sequence<Sources...>) {
  const size_t lanes = size_t{arrays.octets} * 8;
  // A result may be a source too, but only within a lane.
#pragma GCC ivdep
  for (size_t lane = 0; lane < lanes; ++lane) {
    Store(arrays, lane, Function{}(Load<Parameters>(arrays, Sources, lane)...));
  }
}

template <class Function, class Result, class... Parameters>
LaneLoop LoopOf(Result (Function::*)(Parameters...) const) {
  return [](const LaneArrays& arrays) __attribute__((flatten)) {
    Loop<Function, Parameters...>(arrays, std::index_sequence_for<Parameters...>{});
  };
}

}  // namespace lanewise

// The loop that applies a lambda to every lane.
template <class Function>
LaneLoop Each(Function) {
  return lanewise::LoopOf(&Function::operator());
}

}  // namespace isa
