#ifndef TENON_RUNTIME_STAGING_H_
#define TENON_RUNTIME_STAGING_H_

#include <functional>
#include <span>

#include "cache/program.h"
#include "runtime/driver_device.h"

namespace tenon {

// Counts the operands and then the results.
inline const ArrayType& BufferType(const CustomCall& call, size_t buffer) {
  const size_t operands = call.operands.size();
  return buffer < operands ? call.operands[buffer].type : call.results[buffer - operands].type;
}

// Gives `use` host memory in place of each of a call's buffers, with the operands copied in, and
// then copies the results back. Buffers that share a slot share a copy.
void WithHostCopies(const CustomCall& call, Stream& stream, std::span<void* const> addresses,
                    const std::function<void(std::span<void* const>)>& use);

}  // namespace tenon

#endif  // TENON_RUNTIME_STAGING_H_
