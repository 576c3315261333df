// A host such as Python may never destroy its last arrays. An asynchronous device must still be
// idle, and ought to be closed, before the process unloads its vendor's libraries.
#ifndef TENON_RUNTIME_EXIT_HOOK_H_
#define TENON_RUNTIME_EXIT_HOOK_H_

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <list>

namespace tenon {

enum class ExitStage : uint8_t {
  kFinishWork,
  kRelease,  // only if no other thread can use a device again
};

// Calls a function from `RunExitHooks`, unless it is destroyed first. The function must not destroy
// a hook of its own stage, and one that finishes work must own what it uses.
class ExitHook {
 public:
  ExitHook(ExitStage stage, std::function<void()> action);
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  ~ExitHook();

  // Whether this process is a fork of the one that made the hook.
  bool is_inherited() const;

 private:
  friend void RunExitHooks(ExitStage stage);

  ExitStage stage_;
  std::function<void()> action_;
  pid_t process_;
  std::list<ExitHook*>::iterator place_;
};

// Runs this process's hooks of one stage, each once, the newest first.
void RunExitHooks(ExitStage stage);

}  // namespace tenon

#endif  // TENON_RUNTIME_EXIT_HOOK_H_
