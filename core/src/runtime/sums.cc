#include "runtime/sums.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace tenon {
namespace {

// Totals stay in the first cache while each term streams past.
constexpr size_t kSumBlockBytes = 8192;

template <typename T>
void SumAs(std::span<const Share> terms, size_t from, size_t size, std::span<const Share> targets,
           size_t to) {
  alignas(kAlignment) std::array<T, kSumBlockBytes / sizeof(T)> totals;
  for (size_t done = 0; done < size; done += kSumBlockBytes) {
    const size_t bytes = std::min(kSumBlockBytes, size - done);
    std::memcpy(totals.data(), terms[0].buffers[0] + from + done, bytes);
    for (const Share& term : terms.subspan(1)) {
      const auto* const values = reinterpret_cast<const T*>(term.buffers[0] + from + done);
      for (size_t i = 0; i < bytes / sizeof(T); ++i) totals[i] += values[i];
    }
    for (const Share& target : targets) {
      std::memcpy(target.buffers[1] + to + done, totals.data(), bytes);
    }
  }
}

using Summer = decltype(&SumAs<float>);

// Unsigned sums wrap around, and have the bits of signed ones.
Summer SummerOf(const ElementType& element) {
  if (element.name == "float32") return SumAs<float>;
  if (element.name == "float64") return SumAs<double>;
  if (element.name == "int32" || element.name == "uint32") return SumAs<uint32_t>;
  if (element.name == "int64" || element.name == "uint64") return SumAs<uint64_t>;
  return nullptr;
}

}  // namespace

bool CanSum(const ElementType& element) { return SummerOf(element) != nullptr; }

void SumShares(const ElementType& element, std::span<const Share> terms, size_t from, size_t size,
               std::span<const Share> targets, size_t to) {
  SummerOf(element)(terms, from, size, targets, to);
}

}  // namespace tenon
