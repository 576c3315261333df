// The one reduction that the core does itself. The compiler writes kernels for all others.
#ifndef TENON_RUNTIME_SUMS_H_
#define TENON_RUNTIME_SUMS_H_

#include <span>

#include "base/array_type.h"
#include "runtime/team.h"

namespace tenon {

bool CanSum(const ElementType& element);

// Adds `size` bytes at `from` in the operand of each of `terms`, in their order, and stores the
// sums at `to` in the result of each of `targets`.
void SumShares(const ElementType& element, std::span<const Share> terms, size_t from, size_t size,
               std::span<const Share> targets, size_t to);

}  // namespace tenon

#endif  // TENON_RUNTIME_SUMS_H_
