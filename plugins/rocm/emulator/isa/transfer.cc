#include "transfer.h"

#include <unordered_map>

#include "floats.h"

namespace isa {
namespace {

double AsDouble(u64 bits) { return std::bit_cast<double>(bits); }
u64 DoubleBits(double value) { return std::bit_cast<u64>(value); }

template <float Widen(u32), u32 Narrow(float)>
u64 AddPairs(u64 a, u64 b) {
  return Narrow(Widen(a) + Widen(b)) | Narrow(Widen(a >> 16) + Widen(b >> 16)) << 16;
}

#define AS(expression) \
  []([[maybe_unused]] u64 old, u64 x, [[maybe_unused]] u64 expected) -> u64 { return expression; }

const std::unordered_map<std::string_view, Atomic> kAtomics = {
    {"swap", {4, AS(x)}},
    {"cmpswap", {4, AS(old == expected ? x : old)}},
    {"add", {4, AS(old + x)}},
    {"sub", {4, AS(old - x)}},
    {"and", {4, AS(old & x)}},
    {"or", {4, AS(old | x)}},
    {"xor", {4, AS(old ^ x)}},
    {"inc", {4, AS(old >= x ? 0 : old + 1)}},
    {"dec", {4, AS(old == 0 || old > x ? x : old - 1)}},
    {"umin", {4, AS(std::min(old, x))}},
    {"umax", {4, AS(std::max(old, x))}},
    {"smin", {4, AS(std::min<i32>(old, x))}},
    {"smax", {4, AS(std::max<i32>(old, x))}},
    {"smin_x2", {8, AS(std::min<i64>(old, x))}},
    {"smax_x2", {8, AS(std::max<i64>(old, x))}},
    {"add_f32", {4, AS(AsBits(AsFloat(old) + AsFloat(x)))}},
    {"min_f32", {4, AS(AsBits(std::fmin(AsFloat(old), AsFloat(x))))}},
    {"max_f32", {4, AS(AsBits(std::fmax(AsFloat(old), AsFloat(x))))}},
    {"add_f64", {8, AS(DoubleBits(AsDouble(old) + AsDouble(x)))}},
    {"min_f64", {8, AS(DoubleBits(std::fmin(AsDouble(old), AsDouble(x))))}},
    {"max_f64", {8, AS(DoubleBits(std::fmax(AsDouble(old), AsDouble(x))))}},
    {"pk_add_f16", {4, AS((AddPairs<FromHalf, ToHalf>(old, x)))}},
    {"pk_add_bf16", {4, AS((AddPairs<FromBrainFloat, ToBrainFloat>(old, x)))}},
};

#undef AS

const std::unordered_map<std::string_view, Transfer> kTransfers = {
    {"byte", {1}},        {"ubyte", {1}},    {"b8", {1}},           {"u8", {1}},
    {"sbyte", {1, true}}, {"i8", {1, true}}, {"short", {2}},        {"ushort", {2}},
    {"b16", {2}},         {"u16", {2}},      {"sshort", {2, true}}, {"i16", {2, true}},
    {"dword", {4}},       {"b32", {4}},      {"dwordx2", {8}},      {"b64", {8}},
    {"dwordx3", {12}},    {"b96", {12}},     {"dwordx4", {16}},     {"b128", {16}},
};

}  // namespace

std::optional<Transfer> Transfer::Named(std::string_view name) {
  const bool high = RemoveSuffix(name, "_hi"), half = RemoveSuffix(name, "_d16");
  const auto found = kTransfers.find(name);
  if (found == kTransfers.end()) return std::nullopt;
  return Transfer{found->second.bytes, found->second.is_signed, half, high};
}

std::optional<Atomic> Atomic::Named(std::string_view name) {
  const bool widened = !kAtomics.contains(name) && RemoveSuffix(name, "_x2");
  const auto found = kAtomics.find(name);
  if (found == kAtomics.end()) return std::nullopt;
  return widened ? Atomic{8, found->second.update} : found->second;
}

void Atomic::Apply(u8* at, const Lanes* value, const Lanes* expected, Lanes* result,
                   int lane) const {
  const Transfer transfer{bytes};
  const auto from_lane = [&](const Lanes* words) {
    LaneBytes gathered{};
    if (words != nullptr) transfer.FromLane(words, lane, gathered.data());
    return Read<u64>(gathered.data());
  };
  // Storage is aligned as the addresses that it stands for are.
  if (reinterpret_cast<u64>(at) % bytes != 0) throw Fault("misaligned atomic access");
  LaneBytes old{};
  std::memcpy(old.data(), at, bytes);
  const u64 updated = update(Read<u64>(old.data()), from_lane(value), from_lane(expected));
  std::memcpy(at, &updated, bytes);
  if (result != nullptr) transfer.ToLane(old.data(), result, lane);
}

void DeliverToLds(Wave& wave, const Transfer& transfer, const u8* from, int lane, u32 offset,
                  u64 ticket) {
  LaneBytes word{};
  if (transfer.bytes < 4) {
    Write(word.data(), transfer.Extend(from));
    from = word.data();
  }
  const u32 address = Field(wave.s[kM0], 0, 18) + offset + lane * (transfer.bytes > 4 ? 16 : 4);
  wave.group->lds.Store(wave, address, from, std::max(transfer.bytes, 4U), kVectorMemory, ticket);
}

}  // namespace isa
