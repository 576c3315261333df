#include "runtime/exit_hook.h"

#include <unistd.h>

#include <mutex>
#include <utility>

namespace tenon {
namespace {

struct HookList {
  std::mutex mutex;
  std::list<ExitHook*> newest_first;
};

// Never destroyed: hooks may outlive static objects.
HookList& Hooks() {
  static auto* const hooks = new HookList;
  return *hooks;
}

}  // namespace

ExitHook::ExitHook(ExitStage stage, std::function<void()> action)
    : stage_(stage), action_(std::move(action)), process_(getpid()) {
  HookList& hooks = Hooks();
  const std::scoped_lock lock(hooks.mutex);
  place_ = hooks.newest_first.insert(hooks.newest_first.begin(), this);
}

ExitHook::~ExitHook() {
  HookList& hooks = Hooks();
  const std::scoped_lock lock(hooks.mutex);
  hooks.newest_first.erase(place_);
}

bool ExitHook::is_inherited() const { return process_ != getpid(); }

void RunExitHooks(ExitStage stage) {
  HookList& hooks = Hooks();
  std::list<std::function<void()>> actions;
  {
    const std::scoped_lock lock(hooks.mutex);
    for (ExitHook* hook : hooks.newest_first) {
      if (hook->stage_ != stage || !hook->action_ || hook->is_inherited()) continue;
      actions.push_back(std::exchange(hook->action_, nullptr));
    }
  }
  for (const auto& action : actions) action();
}

}  // namespace tenon
