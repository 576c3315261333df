#include "relocation.h"

#include <elf.h>

#include <array>
#include <cstring>
#include <string>

#include "align.h"
#include "tenon/guard.h"

namespace tenon::cpu {
namespace {

using Place = std::span<std::byte>;

constexpr size_t kEntryOffset = 8;  // of the address in a stub

[[noreturn]] void Fail(const std::string& fault) {
  driver::Reject("Cannot load a code object: a relocation " + fault);
}

template <typename Word>
Word Load(Place place) {
  if (place.size() < sizeof(Word)) Fail("lies outside its section");
  Word word;
  std::memcpy(&word, place.data(), sizeof(word));
  return word;
}

template <typename Word>
void Store(Place place, Word word) {
  if (place.size() < sizeof(Word)) Fail("lies outside its section");
  std::memcpy(place.data(), &word, sizeof(word));
}

bool FitsSigned(uint64_t value, int bits) {
  return (value + (uint64_t{1} << (bits - 1))) >> bits == 0;
}

uint64_t Signed(uint64_t value, int bits) {
  if (!FitsSigned(value, bits)) Fail("cannot reach its target");
  return value;
}

// The distance to a callee, or to its stub if the callee is too far.
uint64_t CallDistance(uint64_t from, const Reference& reference, int bits) {
  const uint64_t direct = reference.symbol + reference.addend - from;
  if (FitsSigned(direct, bits)) return direct;
  return Signed(reference.stub + reference.addend - from, bits);
}

[[noreturn]] void Unsupported(uint32_t type) {
  Fail("has the unsupported type " + std::to_string(type) +
       "; compile position-independent code for the small code model");
}

#ifdef __aarch64__

void SetField(Place place, uint64_t value, int position, int bits) {
  const uint32_t mask = ((1U << bits) - 1) << position;
  Store<uint32_t>(place, (Load<uint32_t>(place) & ~mask) | ((value << position) & mask));
}

uint64_t Scaled(uint64_t value, int shift) {
  if (value % (uint64_t{1} << shift) != 0) Fail("has a misaligned target");
  return value >> shift;
}

// ADR and ADRP split their 21 bits.
void SetAddressField(Place place, uint64_t value) {
  SetField(place, value, 29, 2);
  SetField(place, value >> 2, 5, 19);
}

void SetPage(Place place, uint64_t target) {
  SetAddressField(place, Signed((target >> 12) - (Address(place.data()) >> 12), 21));
}

void SetPageOffset(Place place, uint64_t target, int shift) {
  SetField(place, Scaled(target & 0xfff, shift), 10, 12);
}

#endif

}  // namespace

void WriteStub(std::byte* stub, uint64_t target) {
#ifdef __x86_64__
  constexpr std::array<uint8_t, 8> kJump{0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc};  // jmp [rip + 2]
#else
  constexpr std::array<uint32_t, 2> kJump{0x58000050, 0xd61f0200};  // ldr x16, . + 8; br x16
#endif
  std::memcpy(stub, kJump.data(), kEntryOffset);
  std::memcpy(stub + kEntryOffset, &target, sizeof(target));
}

#ifdef __x86_64__

bool UsesOffsetTable(uint32_t type) {
  return type == R_X86_64_GOTPCREL || type == R_X86_64_GOTPCRELX || type == R_X86_64_REX_GOTPCRELX;
}

void Relocate(Place place, const Reference& reference) {
  const uint64_t here = Address(place.data());
  const uint64_t target = reference.symbol + reference.addend;
  const uint64_t entry = reference.stub + kEntryOffset;
  switch (reference.type) {
    case R_X86_64_64:
      return Store<uint64_t>(place, target);
    case R_X86_64_PC64:
      return Store<uint64_t>(place, target - here);
    case R_X86_64_PC32:
      return Store<uint32_t>(place, Signed(target - here, 32));
    case R_X86_64_PLT32:
      return Store<uint32_t>(place, CallDistance(here, reference, 32));
    case R_X86_64_GOTPCREL:
    case R_X86_64_GOTPCRELX:
    case R_X86_64_REX_GOTPCRELX:
      return Store<uint32_t>(place, Signed(entry + reference.addend - here, 32));
    default:
      Unsupported(reference.type);
  }
}

#else

bool UsesOffsetTable(uint32_t type) {
  return type == R_AARCH64_ADR_GOT_PAGE || type == R_AARCH64_LD64_GOT_LO12_NC;
}

void Relocate(Place place, const Reference& reference) {
  const uint64_t here = Address(place.data());
  const uint64_t target = reference.symbol + reference.addend;
  const uint64_t entry = reference.stub + kEntryOffset;
  if (UsesOffsetTable(reference.type) && reference.addend != 0) {
    Fail("into the offset table has an addend");
  }
  switch (reference.type) {
    case R_AARCH64_ABS64:
      return Store<uint64_t>(place, target);
    case R_AARCH64_PREL64:
      return Store<uint64_t>(place, target - here);
    case R_AARCH64_PREL32:
      return Store<uint32_t>(place, Signed(target - here, 32));
    case R_AARCH64_CALL26:
    case R_AARCH64_JUMP26:
      return SetField(place, Scaled(CallDistance(here, reference, 28), 2), 0, 26);
    case R_AARCH64_CONDBR19:
    case R_AARCH64_LD_PREL_LO19:
      return SetField(place, Scaled(Signed(target - here, 21), 2), 5, 19);
    case R_AARCH64_TSTBR14:
      return SetField(place, Scaled(Signed(target - here, 16), 2), 5, 14);
    case R_AARCH64_ADR_PREL_LO21:
      return SetAddressField(place, Signed(target - here, 21));
    case R_AARCH64_ADR_PREL_PG_HI21:
      return SetPage(place, target);
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC:
      return SetPageOffset(place, target, 0);
    case R_AARCH64_LDST16_ABS_LO12_NC:
      return SetPageOffset(place, target, 1);
    case R_AARCH64_LDST32_ABS_LO12_NC:
      return SetPageOffset(place, target, 2);
    case R_AARCH64_LDST64_ABS_LO12_NC:
      return SetPageOffset(place, target, 3);
    case R_AARCH64_LDST128_ABS_LO12_NC:
      return SetPageOffset(place, target, 4);
    case R_AARCH64_ADR_GOT_PAGE:
      return SetPage(place, entry);
    case R_AARCH64_LD64_GOT_LO12_NC:
      return SetPageOffset(place, entry, 3);
    default:
      Unsupported(reference.type);
  }
}

#endif

}  // namespace tenon::cpu
