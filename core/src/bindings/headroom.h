// Room for the compiler to recurse, however deep its caller is.
#ifndef TENON_BINDINGS_HEADROOM_H_
#define TENON_BINDINGS_HEADROOM_H_

#include <cstddef>
#include <functional>

namespace tenon {

// Lets the calling thread go `kFrames` deeper than Python's recursion limit would. It is not
// written in Python, which may have no frame left to do it in. Needs the GIL.
class RecursionHeadroom {
 public:
  static constexpr int kFrames = 4000;

  RecursionHeadroom();
  RecursionHeadroom(const RecursionHeadroom&) = delete;
  RecursionHeadroom& operator=(const RecursionHeadroom&) = delete;
  ~RecursionHeadroom();

  // For a forked child, in which the other threads will never finish.
  static void ForgetOtherThreads();
};

// Whether the calling thread's stack has room for that many frames, and for LLVM.
bool HasStackHeadroom();
// Calls `body` on a new thread that has such room, and waits. Throws what `body` throws.
void RunOnLargeStack(const std::function<void()>& body);

}  // namespace tenon

#endif  // TENON_BINDINGS_HEADROOM_H_
