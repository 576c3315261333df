// Independent chains of multiply-adds that never leave the registers.
#include <stddef.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define CHAINS 12

typedef float Floats __attribute__((vector_size(BYTES)));

size_t operations_per_step(void) { return 2 * CHAINS * (BYTES / sizeof(float)); }

// Every chain tends to term / (1 - factor). The result is their mean.
float multiply_add(size_t steps, float factor, float term) {
  Floats chains[CHAINS];
  for (int i = 0; i < CHAINS; ++i) chains[i] = (Floats){0} + (float)i;
  for (size_t step = 0; step < steps; ++step) {
    for (int i = 0; i < CHAINS; ++i) chains[i] = (chains[i] * factor) + term;
  }
  float total = 0;
  for (int i = 0; i < CHAINS; ++i) {
    for (size_t lane = 0; lane < BYTES / sizeof(float); ++lane) total += chains[i][lane];
  }
  return total * 2 / (float)operations_per_step();
}
