// Sums words from several places at once, which some processors prefetch better than one.
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Words __attribute__((vector_size(32), aligned(8)));

// `count` is a multiple of 8 * STREAMS.
uint64_t sum_words(const uint64_t* words, size_t count) {
  const size_t length = count / STREAMS;
  Words low = {0}, high = {0};
  for (size_t i = 0; i < length; i += 8) {
    for (size_t stream = 0; stream < STREAMS; ++stream) {
      const Words* line = (const Words*)(words + (stream * length) + i);
      low += line[0];
      high += line[1];
    }
  }
  low += high;
  return low[0] + low[1] + low[2] + low[3];
}
