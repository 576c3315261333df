#include "runtime/sums.h"

#include <array>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tenon {
namespace {

constexpr size_t kLineBytes = 64;
// More than this would only push other data out of the caches, and be read before it is written.
constexpr size_t kStreamedBytes = 4 << 20;

void StreamLine(std::byte* to, const void* line) {
#ifdef __SSE2__
  if (reinterpret_cast<uintptr_t>(to) % sizeof(__m128i) == 0) {
    for (size_t i = 0; i < kLineBytes / sizeof(__m128i); ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, static_cast<const __m128i*>(line)[i]);
    }
    return;
  }
#endif
  std::memcpy(to, line, kLineBytes);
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
  const auto sum = [&](size_t start, size_t bytes, const auto& store) {
    alignas(kLineBytes) std::array<T, kLineBytes / sizeof(T)> totals{};
    std::memcpy(totals.data(), terms[0].buffers[0] + from + start, bytes);
    for (const Share& term : terms.subspan(1)) {
      decltype(totals) values{};
      std::memcpy(values.data(), term.buffers[0] + from + start, bytes);
      for (size_t i = 0; i < totals.size(); ++i) totals[i] += values[i];
    }
    for (const Share& target : targets) store(target.buffers[1] + to + start, totals.data());
  };
  const size_t whole = size - (size % kLineBytes);
  if (size * targets.size() > kStreamedBytes) {
    for (size_t start = 0; start < whole; start += kLineBytes) {
      sum(start, kLineBytes, [](std::byte* place, const T* line) { StreamLine(place, line); });
    }
    FinishStreaming();
  } else {
    for (size_t start = 0; start < whole; start += kLineBytes) {
      sum(start, kLineBytes,
          [](std::byte* place, const T* line) { std::memcpy(place, line, kLineBytes); });
    }
  }
  if (whole < size) {
    sum(whole, size - whole,
        [&](std::byte* place, const T* line) { std::memcpy(place, line, size - whole); });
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
