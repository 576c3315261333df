// Allocations and copies.
#include <atomic>
#include <cstdlib>

#include "isa/address_space.h"
#include "standin.h"

namespace standin {
namespace {

using isa::AddressSpace;

constexpr size_t kPage = 4096;

enum Direction : int { kHostToDevice = 1, kDeviceToHost, kDeviceToDevice, kInferred };

struct Pinned {
  size_t size;
  int device;
};

struct Ledger {
  std::map<uint64_t, isa::Region> allocations;
  std::map<int, uint64_t> used;  // By device.
  std::map<const char*, Pinned> pinned;
  uint64_t pinned_bytes = 0;
  std::atomic<uint64_t> blocking_copies = 0;
};

Ledger& TheLedger() {
  static auto* const ledger = new Ledger;
  return *ledger;
}

uint64_t FreeBytes() {
  const uint64_t available = Setting("STANDIN_FREE_MEMORY", MemoryBytes());
  return available - std::min(available, TheLedger().used[CurrentDevice()]);
}

bool OnDevice(const void* pointer) {
  return AddressSpace::Get().IsDeviceAddress(reinterpret_cast<uint64_t>(pointer));
}

bool IsPinned(const void* pointer, size_t bytes) {
  const auto* start = static_cast<const char*>(pointer);
  auto block = TheLedger().pinned.upper_bound(start);
  if (block == TheLedger().pinned.begin()) return false;
  --block;
  return start + bytes <= block->first + block->second.size;
}

// Where the bytes that `pointer` stands for are kept.
void* Storage(const void* pointer, size_t bytes) {
  if (!OnDevice(pointer)) return const_cast<void*>(pointer);
  const auto address = reinterpret_cast<uint64_t>(pointer);
  const isa::Region* region = AddressSpace::Get().Find(address);
  if (region == nullptr || !region->Holds(address, bytes)) {
    throw isa::Fault("out-of-bounds copy of " + std::to_string(bytes) + " bytes at " +
                     isa::Hex(address));
  }
  return region->At(address);
}

}  // namespace

STANDIN_EXPORT Result hipMalloc(uint64_t* address, size_t bytes) {
  return Call([&] {
    *address = 0;
    if (bytes == 0) return;
    if (bytes > FreeBytes()) throw Failure{kOutOfMemory};
    const isa::Region& region = AddressSpace::Get().Allocate(bytes, CurrentDevice());
    ReportHostAccess();
    TheLedger().allocations[region.address] = region;
    TheLedger().used[region.device] += bytes;
    CountLive("allocation", 1);
    *address = region.address;
  });
}

STANDIN_EXPORT Result hipFree(uint64_t address) {
  return Call([&] {
    if (address == 0) return;
    const auto allocation = TheLedger().allocations.extract(address);
    if (allocation.empty()) Misuse("hipFree of " + isa::Hex(address) + ", which is no allocation");
    FinishDevice(allocation.mapped().device);
    TheLedger().used[allocation.mapped().device] -= allocation.mapped().size;
    AddressSpace::Get().Free(address);
    CountLive("allocation", -1);
  });
}

STANDIN_EXPORT Result hipHostMalloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return Call([&] {
    *memory = nullptr;
    if (bytes == 0) return;
    const uint64_t limit = Setting("STANDIN_PINNED_MEMORY", MemoryBytes());
    if (bytes > limit || TheLedger().pinned_bytes > limit - bytes ||
        posix_memalign(memory, kPage, bytes) != 0) {
      throw Failure{kOutOfMemory};
    }
    TheLedger().pinned[static_cast<char*>(*memory)] = {bytes, CurrentDevice()};
    TheLedger().pinned_bytes += bytes;
    CountLive("pinned allocation", 1);
  });
}

STANDIN_EXPORT Result hipHostFree(char* memory) {
  return Call([&] {
    if (memory == nullptr) return;
    const auto block = TheLedger().pinned.extract(memory);
    if (block.empty()) Misuse("hipHostFree of memory that is not from hipHostMalloc");
    FinishDevice(block.mapped().device);
    TheLedger().pinned_bytes -= block.mapped().size;
    std::free(memory);
    CountLive("pinned allocation", -1);
  });
}

// For tests: the copies that have waited for their stream.
STANDIN_EXPORT uint64_t standinBlockingCopies() { return TheLedger().blocking_copies; }

STANDIN_EXPORT Result hipMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return Call([&] {
    *free_bytes = FreeBytes();
    *total_bytes = MemoryBytes();
  });
}

STANDIN_EXPORT Result hipMemcpyAsync(void* to, const void* from, size_t bytes, int direction,
                                     Stream* stream) {
  return Call([&] {
    if (bytes == 0) return;
    const int actual = (OnDevice(to) ? kHostToDevice : 0) | (OnDevice(from) ? kDeviceToHost : 0);
    if (to == nullptr || from == nullptr || (direction != kInferred && direction != actual)) {
      Misuse("a copy's pointers do not fit its direction");
    }
    const auto first = reinterpret_cast<uint64_t>(to), second = reinterpret_cast<uint64_t>(from);
    if (first != second && (first - second < bytes || second - first < bytes)) {
      Misuse("a copy overlaps itself");
    }
    Storage(to, bytes);
    Storage(from, bytes);
    Enqueue(stream, [=] { std::memmove(Storage(to, bytes), Storage(from, bytes), bytes); });
    // HIP documents a copy as synchronous if its host side is not pinned.
    const auto is_pageable = [&](const void* side) {
      return !OnDevice(side) && !IsPinned(side, bytes);
    };
    if (is_pageable(to) || is_pageable(from)) {
      ++TheLedger().blocking_copies;
      FinishStream(stream);
    }
  });
}

}  // namespace standin
