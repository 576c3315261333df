#ifndef TENON_RUNTIME_DRIVER_TABLE_H_
#define TENON_RUNTIME_DRIVER_TABLE_H_

#include <cstddef>

#include "tenon/driver.h"

namespace tenon {

// Whether a driver has an optional entry. The table of an older driver may end before it.
template <typename Entry>
bool Offers(const TenonDriver& driver, Entry TenonDriver::* entry) {
  const auto* const start = reinterpret_cast<const std::byte*>(&driver);
  const auto offset = reinterpret_cast<const std::byte*>(&(driver.*entry)) - start;
  return offset + sizeof(Entry) <= driver.struct_size && driver.*entry != nullptr;
}

}  // namespace tenon

#endif  // TENON_RUNTIME_DRIVER_TABLE_H_
