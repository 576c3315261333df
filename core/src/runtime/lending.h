// A thread that lends another library's arrays to its calls, and waits for each call at once.
#ifndef TENON_RUNTIME_LENDING_H_
#define TENON_RUNTIME_LENDING_H_

namespace tenon {

// Its calls are never queued, so nothing that it lends is copied.
inline constinit thread_local bool is_lending = false;

// A checkpoint that is mapped from a file may start at any byte. No x86 instruction needs the
// alignment of a mere element, and a lender calls no handler that might.
inline bool LendsUnaligned() {
#ifdef __x86_64__
  return is_lending;
#else
  return false;
#endif
}

}  // namespace tenon

#endif  // TENON_RUNTIME_LENDING_H_
