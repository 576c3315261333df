#ifndef TENON_BASE_STRIDED_COPY_H_
#define TENON_BASE_STRIDED_COPY_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/array_type.h"

namespace tenon {

// Copies an array in host memory. Strides are in bytes and may be negative or zero. Neither side
// need be aligned.
void StridedCopy(const ArrayType& type, std::byte* to, std::span<const int64_t> to_strides,
                 const std::byte* from, std::span<const int64_t> from_strides);

}  // namespace tenon

#endif  // TENON_BASE_STRIDED_COPY_H_
