#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <cstdint>

namespace tenon::cpu {

// While it lives, this thread rounds to nearest, traps nothing, and treats subnormal inputs and
// results as zero, as XLA:CPU does.
class KernelFloatMode {
 public:
  KernelFloatMode() : saved_(Read()) { Write((saved_ & kKept) | kMode); }
  ~KernelFloatMode() { Write(saved_); }
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kKept = 0x003f;  // the exception flags, which are slow to change
  static constexpr uint64_t kMode = 0x9fc0;
  static uint64_t Read() { return _mm_getcsr(); }
  static void Write(uint64_t mode) { _mm_setcsr(mode); }
#else
  static constexpr uint64_t kKept = 0;
  static constexpr uint64_t kMode = 1 << 24;
  static uint64_t Read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  uint64_t saved_;
};

}  // namespace tenon::cpu
