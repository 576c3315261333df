// Checked access to global memory, scratch and LDS.
#include "wave.h"

namespace isa {
namespace {

[[noreturn]] void OutOfBounds(const char* space, u64 address, u32 bytes, const std::string& why) {
  throw Fault(std::string("out-of-bounds ") + space + " access of " + std::to_string(bytes) +
              " bytes at " + Hex(address) + ": " + why);
}

[[noreturn]] void Race(u32 address, const char* verb, int other) {
  throw Fault("LDS race at " + Hex(address) + ": wave " + std::to_string(other) + ' ' + verb +
              " it, and no s_barrier lies between");
}

// Calls `visit` with each word's index, and the mask of its bytes that the access covers.
template <class Visit>
void ForEachWord(u32 address, u32 bytes, Visit visit) {
  u32 mask = ((1U << bytes) - 1) << address % 4;
  for (u32 word = address / 4; mask != 0; mask >>= 4, ++word) visit(word, mask & 15);
}

}  // namespace

void Workgroup::Find(u64 address, u32 bytes, bool writes) {
  const Region* region = AddressSpace::Get().Find(address);
  if (region == nullptr) OutOfBounds("global", address, bytes, "no allocation holds that address");
  if (!region->Holds(address, bytes)) {
    OutOfBounds("global", address, bytes,
                "the allocation at " + Hex(region->address) + " has " +
                    std::to_string(region->size) + " bytes");
  }
  if (region->device != device) {
    throw Fault(Hex(address) + " is another device's memory");
  }
  if (writes && !region->writable) throw Fault(Hex(address) + " is read-only");
  recent = *region;
}

u8* Wave::Scratch(int lane, u32 address, u32 bytes) {
  const u32 size = group->scratch_bytes;
  if (u64{address} + bytes > size) {
    OutOfBounds("scratch", address, bytes, "a lane has " + std::to_string(size) + " bytes");
  }
  return &scratch[u64{size} * lane + address];
}

void Lds::Reset(u32 size, bool finds_races) {
  bytes_.assign(size, 0xff);
  if (words_.size() <= size / 4) words_.resize(size / 4 + 1);
  finds_races_ = finds_races;
  PassBarrier();
}

u8* Lds::At(u32 address, u32 bytes) {
  if (u64{address} + bytes > bytes_.size()) {
    OutOfBounds("LDS", address, bytes,
                "the workgroup has " + std::to_string(bytes_.size()) + " bytes");
  }
  return &bytes_[address];
}

void Lds::CheckWritten(const Wave& wave, const Word& word, u32 address) const {
  const Waits& writer = wave.group->waves[word.writer].waits;
  if (word.queue == kVectorMemory && !writer.Done(kVectorMemory, word.ticket)) {
    throw Fault("LDS at " + Hex(address) + " is used before the s_waitcnt vmcnt of wave " +
                std::to_string(word.writer) + "'s load into it");
  }
  if (finds_races_ && word.writer != wave.number) Race(address, "wrote", word.writer);
}

const u8* Lds::Load(const Wave& wave, u32 address, u32 bytes) {
  const u8* from = At(address, bytes);
  const auto& waves = wave.group->waves;
  ForEachWord(address, bytes, [&](u32 index, u8 mask) {
    Word& word = words_[index];
    if (!waves[word.writer].waits.Published(word.queue, word.ticket) &&
        (word.written & mask) != 0) {
      CheckWritten(wave, word, index * 4);
    }
    // Waves run in turn, so the first reader is the one that a later writer can race with.
    if (word.read_in != epoch_) {
      word.read_in = epoch_;
      word.reader = wave.number;
      word.read = mask;
    } else if (word.reader == wave.number) {
      word.read |= mask;
    }
  });
  return from;
}

void Lds::Store(const Wave& wave, u32 address, const u8* from, u32 bytes, Queue queue, u64 ticket) {
  u8* to = At(address, bytes);
  // Many waves may write one value to one place.
  const auto changes = [&] { return std::memcmp(to, from, bytes) != 0; };
  ForEachWord(address, bytes, [&](u32 index, u8 mask) {
    Word& word = words_[index];
    const bool fresh = !wave.group->waves[word.writer].waits.Published(word.queue, word.ticket);
    const bool in_order = word.writer == wave.number && word.queue == queue;
    if (fresh && !in_order && (word.written & mask) != 0 && changes()) {
      CheckWritten(wave, word, index * 4);
    }
    if (word.read_in == epoch_ && word.reader != wave.number && (word.read & mask) != 0 &&
        finds_races_ && changes()) {
      Race(index * 4, "read", word.reader);
    }
    word.written = fresh && in_order ? word.written | mask : mask;
    word.writer = wave.number;
    word.queue = queue;
    word.ticket = ticket;
  });
  std::memcpy(to, from, bytes);
}

}  // namespace isa
