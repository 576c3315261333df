// Branches, waits, barriers and the wave's own settings.
#include <unordered_map>
#include <unordered_set>

#include "syntax.h"

namespace isa {
namespace {

using Condition = bool (*)(const Wave&);

const std::unordered_map<std::string_view, Condition> kBranches = {
    {"s_branch", [](const Wave&) { return true; }},
    {"s_cbranch_scc0", [](const Wave& wave) { return !wave.scc; }},
    {"s_cbranch_scc1", [](const Wave& wave) { return wave.scc; }},
    {"s_cbranch_vccz", [](const Wave& wave) { return wave.Pair(kVcc) == 0; }},
    {"s_cbranch_vccnz", [](const Wave& wave) { return wave.Pair(kVcc) != 0; }},
    {"s_cbranch_execz", [](const Wave& wave) { return wave.exec() == 0; }},
    {"s_cbranch_execnz", [](const Wave& wave) { return wave.exec() != 0; }},
};

// Neither time nor caches are emulated.
const std::unordered_set<std::string_view> kWithoutEffect = {
    "s_nop",       "v_nop",    "s_setprio",   "s_icache_inv", "s_dcache_inv",
    "s_dcache_wb", "s_wakeup", "buffer_wbl2", "buffer_inv",   "s_dcache_inv_vol"};

Action DecodeWait(u32 counts) {
  const u32 vector = Field(counts, 0, 4) | Field(counts, 14, 2) << 4;
  const u32 other = Field(counts, 8, 4);
  return [=](Wave& wave) {
    wave.waits.Await(kVectorMemory, vector);
    wave.waits.Await(kLds, other);
    if (other == 0) wave.waits.Await(kScalarMemory, 0);
  };
}

Action DecodeModeAccess(Syntax& syntax, u32 selector) {
  if (Field(selector, 0, 6) != 1) throw Fault("of the hardware registers only MODE is emulated");
  const u32 first = Field(selector, 6, 5);
  const u32 mask = ((u64{2} << Field(selector, 11, 5)) - 1) << first;
  if (syntax.name == "s_getreg_b32") {
    return [=, to = syntax.Get(0)](Wave& wave) { wave.Set(to, (wave.mode & mask) >> first); };
  }
  return [=, from = syntax.Get(1)](Wave& wave) {
    wave.SetMode((wave.mode & ~mask) | (wave.Get(from) << first & mask));
  };
}

Action Enter(Wave::State state) {
  return [state](Wave& wave) { wave.state = state; };
}

}  // namespace

Action DecodeControl(Syntax& syntax) {
  const std::string& name = syntax.name;
  const u32 immediate = Field(syntax.first_word, 0, 16);
  const i64 distance = 4 * static_cast<int16_t>(immediate);
  if (const auto branch = kBranches.find(name); branch != kBranches.end()) {
    if (name.starts_with("s_cbranch_vcc")) syntax.Implicit(kVcc, 2);
    return [distance, taken = branch->second](Wave& wave) {
      if (taken(wave)) wave.pc += distance;
    };
  }
  if (kWithoutEffect.contains(name)) {
    syntax.IgnoreModifiers();
    return [](Wave&) {};
  }
  if (name == "s_waitcnt") {
    syntax.IgnoreModifiers();
    return DecodeWait(immediate);
  }
  if (name == "s_endpgm") return Enter(Wave::kEnded);
  if (name == "s_barrier") return Enter(Wave::kAtBarrier);
  if (name == "s_sleep") return Enter(Wave::kSleeping);
  if (name == "s_trap") return [](Wave&) { throw Fault("the kernel trapped"); };
  if (name == "s_getpc_b64" || name == "s_call_b64") {
    return [to = syntax.Get(0), step = name == "s_call_b64" ? distance : 0](Wave& wave) {
      wave.Set(to, wave.pc);
      wave.pc += step;
    };
  }
  if (name == "s_setpc_b64" || name == "s_swappc_b64") {
    const Operand link = name == "s_swappc_b64" ? syntax.Get(0) : Operand{};
    return [link, target = syntax.Get(syntax.operands() - 1)](Wave& wave) {
      const u64 back = wave.pc;
      wave.pc = wave.Get(target);
      wave.Set(link, back);
    };
  }
  if (name == "s_getreg_b32" || name.starts_with("s_setreg_")) {
    return DecodeModeAccess(syntax, immediate);
  }
  if (name == "s_set_gpr_idx_on") {
    return [index = syntax.Get(0), operands = Field(immediate, 8, 4)](Wave& wave) {
      wave.s[kM0] = (wave.s[kM0] & ~0xf0ffU) | (wave.Get(index) & 0xff) | operands << 12;
      wave.indexing = true;
    };
  }
  if (name == "s_set_gpr_idx_off") return [](Wave& wave) { wave.indexing = false; };
  return {};
}

}  // namespace isa
