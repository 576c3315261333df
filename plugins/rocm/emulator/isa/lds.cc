// The ds_ instructions.
#include "transfer.h"

namespace isa {
namespace {

// The one or two offsets of a read or write.
struct Offsets {
  std::array<u32, 2> bytes{};
  int count = 1;
};

// `name` is such as 2st64_b32, or _u8.
std::optional<Transfer> DecodeShape(Syntax& syntax, std::string_view name, Offsets& offsets) {
  offsets.count = RemovePrefix(name, "2") ? 2 : 1;
  const u32 stride = RemovePrefix(name, "st64") ? 64 : 1;
  RemovePrefix(name, "_");
  const auto transfer = Transfer::Named(name);
  if (!transfer) return std::nullopt;
  if (offsets.count == 1) {
    offsets.bytes[0] = syntax.Number("offset");
  } else {
    offsets.bytes[0] = syntax.Number("offset0") * stride * transfer->bytes;
    offsets.bytes[1] = syntax.Number("offset1") * stride * transfer->bytes;
  }
  return transfer;
}

Action DecodeRead(Syntax& syntax, std::string_view name) {
  Offsets offsets;
  const auto shape = DecodeShape(syntax, name, offsets);
  if (!shape) return {};
  return [offsets, transfer = *shape, result = syntax.LoadResult(0, kLds),
          address = syntax.Vector(1).index](Wave& wave) {
    ForEachLane(wave.exec(), [&](int lane) {
      const u32 base = wave.v[address][lane];
      for (int at = 0; at < offsets.count; ++at) {
        transfer.ToLane(wave.group->lds.Load(wave, base + offsets.bytes[at], transfer.bytes),
                        &wave.v[result.index + at * transfer.bytes / 4], lane);
      }
    });
    wave.waits.Issue(kLds, result);
  };
}

Action DecodeWrite(Syntax& syntax, std::string_view name) {
  Offsets offsets;
  const auto shape = DecodeShape(syntax, name, offsets);
  if (!shape) return {};
  const std::array data{syntax.Vector(1).index, syntax.Vector(offsets.count).index};
  return [=, transfer = *shape, address = syntax.Vector(0).index](Wave& wave) {
    const u64 ticket = wave.waits.Issue(kLds);
    ForEachLane(wave.exec(), [&](int lane) {
      for (int at = 0; at < offsets.count; ++at) {
        LaneBytes bytes{};
        transfer.FromLane(&wave.v[data[at]], lane, bytes.data());
        wave.group->lds.Store(wave, wave.v[address][lane] + offsets.bytes[at], bytes.data(),
                              transfer.bytes, kLds, ticket);
      }
    });
  };
}

// Each group of 16 lanes reads a matrix with 16 columns, row after row. Each lane gets a column.
Action DecodeTransposedRead(Syntax& syntax, int bits) {
  return [bits, result = syntax.LoadResult(0, kLds), address = syntax.Vector(1).index,
          offset = static_cast<u32>(syntax.Number("offset"))](Wave& wave) {
    if (wave.exec() != kAllLanes) throw Fault("a transposing read needs every lane on");
    std::array<u64, kLanes> read{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const u32 at = wave.v[address][lane] + offset;
      if (at % 8 != 0) throw Fault("misaligned transposing read at " + Hex(at));
      read[lane] = Read<u64>(wave.group->lds.Load(wave, at, 8));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      u64 column = 0;
      for (int row = 0; row < 64 / bits; ++row) {
        const int first = (row * 16 + lane % 16) * bits;
        column |= u64{Field(read[(lane & ~15) + first / 64], first % 64, bits)} << row * bits;
      }
      wave.v[result.index][lane] = column;
      wave.v[result.index + 1][lane] = column >> 32;
    }
    wave.waits.Issue(kLds, result);
  };
}

int SwizzleSource(u32 pattern, int lane) {
  if (pattern >= 0xc000) {
    const u32 fixed = Field(pattern, 0, 5), by = Field(pattern, 5, 5);
    const u32 moved = Field(pattern, 10, 1) != 0 ? lane - by : lane + by;
    return static_cast<int>((lane & (32 | fixed)) | (moved & 31 & ~fixed));
  }
  if (pattern >= 0x8000) return static_cast<int>((lane & ~3) | Field(pattern, lane % 4 * 2, 2));
  return static_cast<int>(((lane & (32 | Field(pattern, 0, 5))) | Field(pattern, 5, 5)) ^
                          Field(pattern, 10, 5));
}

// These use LDS's wiring and none of its memory. A lane that is off gives zero.
Action DecodeShuffle(Syntax& syntax) {
  const bool swizzles = syntax.name == "ds_swizzle_b32", pushes = syntax.name == "ds_permute_b32";
  const u32 offset = Field(syntax.first_word, 0, 16);
  syntax.Take("offset");
  if (swizzles && offset >= 0xe000) throw Fault("unknown modifier: the swizzle for FFTs");
  const Operand result = syntax.LoadResult(0, kLds);
  return [=, address = syntax.Vector(1).index,
          data = syntax.Vector(swizzles ? 1 : 2).index](Wave& wave) {
    const u64 exec = wave.exec();
    Lanes moved{};
    ForEachLane(exec, [&](int lane) {
      const u32 other =
          swizzles ? SwizzleSource(offset, lane) : (wave.v[address][lane] + offset) / 4 % kLanes;
      if (pushes) {
        moved[other] = wave.v[data][lane];
      } else if ((exec >> other & 1) != 0) {
        moved[lane] = wave.v[data][other];
      }
    });
    ForEachLane(exec, [&](int lane) { wave.v[result.index][lane] = moved[lane]; });
    wave.waits.Issue(kLds, result);
  };
}

// `name` is such as min_rtn_i64.
Action DecodeAtomic(Syntax& syntax, std::string_view name) {
  const std::string type(name.substr(name.rfind('_') + 1));
  RemoveSuffix(name, "_" + type);
  const bool returns = RemoveSuffix(name, "_rtn"), compares = name == "cmpst";
  std::string global(compares ? "cmpswap" : name == "wrxchg" ? "swap" : name);
  if (type.find('f') != std::string::npos) {
    global += "_" + type;
  } else {
    if (name == "min" || name == "max") global.insert(0, type[0] == 'i' ? "s" : "u");
    if (type.ends_with("64")) global += "_x2";
  }
  const auto named = Atomic::Named(global);
  if (!named) return {};
  const Operand result = returns ? syntax.LoadResult(0, kLds) : Operand{};
  const int first = returns ? 1 : 0;
  return [=, atomic = *named, address = syntax.Vector(first).index,
          expected = syntax.Vector(first + 1).index,
          value = syntax.Vector(syntax.operands() - 1).index,
          offset = static_cast<u32>(syntax.Number("offset"))](Wave& wave) {
    ForEachLane(wave.exec(), [&](int lane) {
      atomic.Apply(wave.group->lds.At(wave.v[address][lane] + offset, atomic.bytes), &wave.v[value],
                   &wave.v[expected], returns ? &wave.v[result.index] : nullptr, lane);
    });
    wave.waits.Issue(kLds, result);
  };
}

}  // namespace

Action DecodeLds(Syntax& syntax) {
  std::string_view name = syntax.name;
  if (!RemovePrefix(name, "ds_")) return {};
  if (name == "swizzle_b32" || name.ends_with("permute_b32")) return DecodeShuffle(syntax);
  if (RemovePrefix(name, "read_b64_tr_b")) {
    return DecodeTransposedRead(syntax, std::stoi(std::string(name)));
  }
  if (RemovePrefix(name, "read")) return DecodeRead(syntax, name);
  if (RemovePrefix(name, "write")) return DecodeWrite(syntax, name);
  return DecodeAtomic(syntax, name);
}

}  // namespace isa
