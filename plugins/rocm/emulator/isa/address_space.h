// The memory that kernels can address.
#pragma once

#include <map>

#include "basics.h"

namespace isa {

struct Region {
  u64 address = 0;
  u64 size = 0;
  u8* bytes = nullptr;
  int device = 0;
  bool writable = true;

  bool Holds(u64 first, u64 count) const {
    return count <= size && first - address <= size - count;
  }
  u8* At(u64 where) const { return bytes + (where - address); }
};

// A device's addresses lie in pages that the host cannot touch. The bytes are kept elsewhere.
class AddressSpace {
 public:
  // A scalar load may be widened to this alignment, so that much can be read beyond a region.
  static constexpr u64 kSlack = 64;

  static AddressSpace& Get();

  // The new bytes are all ones, which is a NaN in every wide format.
  Region& Allocate(u64 size, int device);
  void Free(u64 address);

  const Region* Find(u64 address) const;
  bool IsDeviceAddress(u64 address) const { return address - first_ < kSpan; }

 private:
  static constexpr u64 kSpan = u64{1} << 40;

  AddressSpace();
  u64 FindRoom(u64 size);

  u64 first_;
  u64 next_;
  std::map<u64, Region> regions_;
};

// A region that lives as long as this object.
class Allocation {
 public:
  Allocation(u64 size, int device) : region_(AddressSpace::Get().Allocate(size, device)) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { AddressSpace::Get().Free(region_.address); }

  Region* operator->() const { return &region_; }

 private:
  Region& region_;
};

}  // namespace isa
