#include "runtime/sums.h"

#include <bit>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tenon {
namespace {

// What a register holds on every machine.
template <typename T>
using Lanes [[gnu::vector_size(16)]] = T;
constexpr size_t kLineBytes = 64;
// More than this would only push other data out of the caches, and be read before it is written.
constexpr size_t kStreamedBytes = 4 << 20;

template <typename T>
void StoreLanes(std::byte* to, Lanes<T> lanes, [[maybe_unused]] bool streams) {
#ifdef __SSE2__
  if (streams && reinterpret_cast<uintptr_t>(to) % sizeof lanes == 0) {
    return _mm_stream_si128(reinterpret_cast<__m128i*>(to), std::bit_cast<__m128i>(lanes));
  }
#endif
  std::memcpy(to, &lanes, sizeof lanes);
}

template <typename T>
T LoadAs(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

void FinishStreaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// A line at a time, so that all the terms and targets stream at once.
template <typename T>
void SumAs(std::span<const Share> terms, size_t from, size_t size, std::span<const Share> targets,
           size_t to) {
  constexpr size_t kStep = sizeof(Lanes<T>);
  constexpr size_t kSteps = kLineBytes / kStep;
  const bool streams = size * targets.size() > kStreamedBytes;
  size_t done = 0;
  for (; done + kLineBytes <= size; done += kLineBytes) {
    Lanes<T> totals[kSteps];  // NOLINT(modernize-avoid-c-arrays): std::array drops the attribute.
    const std::byte* const first = terms[0].buffers[0] + from + done;
    for (size_t i = 0; i < kSteps; ++i) totals[i] = LoadAs<Lanes<T>>(first + (i * kStep));
    for (const Share& term : terms.subspan(1)) {
      const std::byte* const line = term.buffers[0] + from + done;
      for (size_t i = 0; i < kSteps; ++i) totals[i] += LoadAs<Lanes<T>>(line + (i * kStep));
    }
    for (const Share& target : targets) {
      std::byte* const line = target.buffers[1] + to + done;
      for (size_t i = 0; i < kSteps; ++i) StoreLanes<T>(line + (i * kStep), totals[i], streams);
    }
  }
  if (streams) FinishStreaming();
  for (; done < size; done += sizeof(T)) {
    T total = LoadAs<T>(terms[0].buffers[0] + from + done);
    for (const Share& term : terms.subspan(1)) total += LoadAs<T>(term.buffers[0] + from + done);
    for (const Share& target : targets)
      std::memcpy(target.buffers[1] + to + done, &total, sizeof total);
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
