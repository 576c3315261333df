// Scalar, global, flat, scratch and buffer memory instructions.
#include "transfer.h"

namespace isa {
namespace {

// Where a lane's access goes. A buffer's range check may leave fewer bytes than were asked for.
struct Place {
  u8* at;
  u32 bytes;
};

using Places = std::array<Place, kLanes>;

struct BufferResource {
  BufferResource(const Wave& wave, int first)
      : base(wave.Pair(first) << 16 >> 16),
        stride(Field(wave.s[first + 1], 16, 14)),
        records(wave.s[first + 2]) {
    if (Field(wave.s[first + 1], 31, 1) != 0 || Field(wave.s[first + 3], 23, 1) != 0) {
      throw Fault("buffers that swizzle or add the lane's number are not emulated");
    }
  }

  u64 base;
  u32 stride, records;
};

struct Addressing {
  enum Space : u8 { kGlobal, kFlat, kScratch, kBuffer };

  Space space;
  Operand vector, scalar, buffer_offset;
  i64 offset = 0;
  bool indexed = false, offset_in_lane = false;

  void Locate(Wave& wave, u32 bytes, bool writes, Places& places) const {
    if (space == kBuffer) return LocateInBuffer(wave, bytes, writes, places);
    const u64 base = wave.Get(scalar) + offset;
    const Lanes* words = &wave.v[vector.index];
    Workgroup& group = *wave.group;
    ForEachLane(wave.exec(), [&](int lane) {
      u64 address = base;
      if (vector.count != 0) address += words[0][lane];
      if (vector.count == 2) address += u64{words[1][lane]} << 32;
      const u64 aperture = space == kFlat ? address >> 32 << 32 : 0;
      if (space == kScratch || aperture == kPrivateAperture) {
        places[lane] = {wave.Scratch(lane, address, bytes), bytes};
      } else if (aperture == kSharedAperture) {
        places[lane] = {group.lds.At(address, bytes), bytes};
      } else {
        places[lane] = {group.Global(address, bytes, writes), bytes};
      }
    });
  }

  // As the manual has it, the scalar offset takes no part in the range check.
  void LocateInBuffer(Wave& wave, u32 bytes, bool writes, Places& places) const {
    const BufferResource buffer(wave, scalar.index);
    const u64 base = buffer.base + wave.Get(buffer_offset);
    ForEachLane(wave.exec(), [&](int lane) {
      const u32 index = indexed ? wave.v[vector.index][lane] : 0;
      const u32 within = offset + (offset_in_lane ? wave.v[vector.index + indexed][lane] : 0);
      u32 inside = bytes;
      if (indexed && buffer.stride != 0) {
        if (index >= buffer.records) inside = 0;
      } else if (u64{within} + bytes > buffer.records) {
        inside = within < buffer.records ? (buffer.records - within) & ~3U : 0;
      }
      const u64 address = base + u64{index} * buffer.stride + within;
      places[lane] = {inside != 0 ? wave.group->Global(address, inside, writes) : nullptr, inside};
    });
  }
};

// Reads the operands that give an address: the vector one at `first`, and the rest from `second`.
Addressing DecodeAddress(Syntax& syntax, Addressing::Space space, int first, int second) {
  Addressing address{space, syntax.Get(first)};
  if (space != Addressing::kFlat) address.scalar = syntax.Get(second);
  address.offset = syntax.Number("offset");
  if (space == Addressing::kBuffer) {
    address.buffer_offset = syntax.Get(second + 1);
    address.indexed = syntax.Flag("idxen");
    address.offset_in_lane = syntax.Flag("offen");
  }
  // These steer caches.
  for (const char* modifier : {"sc0", "sc1", "nt"}) syntax.Take(modifier);
  return address;
}

// Calls `deliver` with each lane and its bytes. Those outside a buffer are zero.
template <class Deliver>
void Fetch(Wave& wave, const Addressing& address, u32 bytes, Deliver deliver) {
  Places places;
  address.Locate(wave, bytes, false, places);
  ForEachLane(wave.exec(), [&](int lane) {
    if (places[lane].bytes == bytes) return deliver(lane, places[lane].at);
    LaneBytes padded{};
    std::copy_n(places[lane].at, places[lane].bytes, padded.data());
    deliver(lane, padded.data());
  });
}

Action DecodeLoad(Syntax& syntax, Addressing::Space space, std::string_view name) {
  const bool to_lds = RemovePrefix(name, "lds_") || syntax.Flag("lds");
  const auto named = Transfer::Named(name);
  if (!named) return {};
  const Transfer transfer = *named;
  if (to_lds) {
    syntax.Implicit(kM0, 1);
    return [transfer, address = DecodeAddress(syntax, space, 0, 1)](Wave& wave) {
      const u64 ticket = wave.waits.Issue(kVectorMemory);
      Fetch(wave, address, transfer.bytes, [&](int lane, const u8* from) {
        DeliverToLds(wave, transfer, from, lane, address.offset, ticket);
      });
    };
  }
  const Operand result = syntax.LoadResult(0, kVectorMemory);
  return [=, address = DecodeAddress(syntax, space, 1, 2)](Wave& wave) {
    Lanes* to = &wave.v[result.index];
    Fetch(wave, address, transfer.bytes,
          [&](int lane, const u8* from) { transfer.ToLane(from, to, lane); });
    wave.waits.Issue(kVectorMemory, result);
  };
}

Action DecodeStore(Syntax& syntax, Addressing::Space space, std::string_view name) {
  const auto named = Transfer::Named(name);
  if (!named) return {};
  const int data_at = space == Addressing::kBuffer ? 0 : 1;
  return [transfer = *named, data = syntax.Vector(data_at),
          address = DecodeAddress(syntax, space, 1 - data_at, 2)](Wave& wave) {
    Places places;
    address.Locate(wave, transfer.bytes, true, places);
    ForEachLane(wave.exec(), [&](int lane) {
      Transfer part = transfer;
      part.bytes = places[lane].bytes;
      part.FromLane(&wave.v[data.index], lane, places[lane].at);
    });
    wave.waits.Issue(kVectorMemory);
  };
}

Action DecodeAtomic(Syntax& syntax, Addressing::Space space, std::string_view name) {
  const auto named = Atomic::Named(name);
  if (!named) return {};
  const bool returns = syntax.Flag("sc0"), in_buffer = space == Addressing::kBuffer;
  const int first = returns || in_buffer ? 1 : 0;
  const Operand data = syntax.Vector(in_buffer ? 0 : first + 1);
  Operand result = returns ? syntax.LoadResult(0, kVectorMemory) : Operand{};
  if (returns) result.count = named->bytes / 4;
  const Addressing address = DecodeAddress(syntax, space, first, in_buffer ? 2 : first + 2);
  return [=, atomic = *named](Wave& wave) {
    Places places;
    address.Locate(wave, atomic.bytes, true, places);
    const Lanes* value = &wave.v[data.index];
    const Lanes* expected = data.count * 4U > atomic.bytes ? value + atomic.bytes / 4 : nullptr;
    ForEachLane(wave.exec(), [&](int lane) {
      alignas(8) LaneBytes nowhere{};
      atomic.Apply(places[lane].bytes == atomic.bytes ? places[lane].at : nowhere.data(), value,
                   expected, returns ? &wave.v[result.index] : nullptr, lane);
    });
    wave.waits.Issue(kVectorMemory, result);
  };
}

Action DecodeScalarLoad(Syntax& syntax) {
  const Operand result = syntax.Get(0), base = syntax.Get(1), offset = syntax.Get(2);
  const i64 constant = syntax.Number("offset") + static_cast<i32>(offset.value);
  syntax.Take("glc");
  return [=](Wave& wave) {
    const u64 within = constant + (offset.kind == Operand::kScalar ? wave.Get(offset) : 0);
    u64 address = wave.Pair(base.index) + within;
    u32 bytes = result.count * 4;
    if (base.count == 4) {
      const BufferResource buffer(wave, base.index);
      const u64 size = u64{buffer.records} * std::max(buffer.stride, 1U);
      address = buffer.base + within;
      bytes = within < size ? std::min<u64>(bytes, size - within) & ~3U : 0;
    }
    address &= ~u64{3};
    std::array<u32, 16> words{};
    if (bytes != 0) {
      // LLVM widens a load as far as its alignment shows that no page ends.
      const u32 needed = address % std::bit_ceil(bytes) == 0 ? bytes / 8 * 4 + 1 : bytes;
      std::memcpy(words.data(), wave.group->Global(address, needed, false), bytes);
    }
    std::copy_n(words.begin(), result.count, &wave.s[result.index]);
    wave.waits.IssueScalarLoad(result);
  };
}

}  // namespace

Action DecodeMemory(Syntax& syntax) {
  std::string_view name = syntax.name;
  if (name.starts_with("s_load_dword") || name.starts_with("s_buffer_load_dword")) {
    return DecodeScalarLoad(syntax);
  }
  for (const auto& [prefix, space] : {std::pair{"global_", Addressing::kGlobal},
                                      {"flat_", Addressing::kFlat},
                                      {"scratch_", Addressing::kScratch},
                                      {"buffer_", Addressing::kBuffer}}) {
    if (!RemovePrefix(name, prefix)) continue;
    if (RemovePrefix(name, "load_")) return DecodeLoad(syntax, space, name);
    if (RemovePrefix(name, "store_")) return DecodeStore(syntax, space, name);
    if (RemovePrefix(name, "atomic_")) return DecodeAtomic(syntax, space, name);
  }
  return {};
}

}  // namespace isa
