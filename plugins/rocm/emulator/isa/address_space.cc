#include "address_space.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace isa {
namespace {

constexpr u64 kPage = 4096;
constexpr u64 kGap = 16 * kPage;
// Beyond this, poison would make a test of huge allocations need that much memory.
constexpr u64 kMaxPoison = u64{256} << 20;

u8* Poisoned(u64 size) {
  const u64 padded = RoundUp(size + AddressSpace::kSlack, kPage);
  void* bytes = size > kMaxPoison ? mmap(nullptr, padded, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                                  : std::aligned_alloc(kPage, padded);
  if (bytes == nullptr || bytes == MAP_FAILED) throw std::bad_alloc();
  std::memset(bytes, 0xff, std::min(size + AddressSpace::kSlack, kMaxPoison));
  return static_cast<u8*>(bytes);
}

}  // namespace

AddressSpace& AddressSpace::Get() {
  static auto* const space = new AddressSpace;  // Outlives the destructors that free memory.
  return *space;
}

AddressSpace::AddressSpace() {
  void* pages = mmap(nullptr, kSpan, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  first_ = reinterpret_cast<u64>(pages);
  next_ = first_ + kGap;
}

// Addresses are reused as late as possible, so that a use after free finds nothing.
u64 AddressSpace::FindRoom(u64 size) {
  const u64 needed = RoundUp(size, kPage) + kGap;
  for (int laps = 0; laps < 2;) {
    if (!IsDeviceAddress(next_ + needed)) {
      next_ = first_ + kGap;
      ++laps;
      continue;
    }
    const auto above = regions_.lower_bound(next_);
    const u64 address = next_;
    if (above == regions_.end() || above->first >= address + needed) {
      next_ += needed;
      return address;
    }
    next_ = above->first + RoundUp(above->second.size, kPage) + kGap;
  }
  throw std::bad_alloc();
}

Region& AddressSpace::Allocate(u64 size, int device) {
  if (size >= kSpan) throw std::bad_alloc();
  const u64 address = FindRoom(size);
  const Region region{address, size, Poisoned(size), device};
  return regions_[address] = region;
}

void AddressSpace::Free(u64 address) {
  const Region region = regions_.extract(address).mapped();
  if (region.size > kMaxPoison) {
    munmap(region.bytes, RoundUp(region.size + kSlack, kPage));
  } else {
    std::free(region.bytes);
  }
}

const Region* AddressSpace::Find(u64 address) const {
  auto found = regions_.upper_bound(address);
  if (found == regions_.begin()) return nullptr;
  --found;
  return found->second.Holds(address, 1) ? &found->second : nullptr;
}

}  // namespace isa
