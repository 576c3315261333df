#ifndef TENON_RUNTIME_COMPLETION_QUEUE_H_
#define TENON_RUNTIME_COMPLETION_QUEUE_H_

#include <memory>
#include <thread>
#include <vector>

#include "runtime/driver_device.h"
#include "runtime/event.h"
#include "runtime/exit_hook.h"
#include "runtime/host_copies.h"

namespace tenon {

// What submitted work relies on.
struct InFlight {
  std::vector<std::shared_ptr<const void>> keep_alive;
  // Earlier work on the same stream. If one fails, so does this.
  std::vector<EventPtr> inputs;
  // These are finished before the work's event completes.
  StagedChunks copies;
  // `DownTo` does not count uploads, since one call may have any number of them.
  bool is_upload = false;
};

// A thread that follows an asynchronous stream, completing events and freeing what work held.
class CompletionQueue {
 public:
  explicit CompletionQueue(std::shared_ptr<DriverDevice> device);
  CompletionQueue(const CompletionQueue&) = delete;
  CompletionQueue& operator=(const CompletionQueue&) = delete;
  // Waits for all that was added.
  ~CompletionQueue();

  EventPtr Add(DriverEvent marker, InFlight work);
  // Waits for all that was added so far. Does nothing on the queue's own thread.
  void Flush();
  bool HasWork() const;
  // The event after which at most `count` entries, uploads aside, wait their turn. Null if that is
  // so already, and on the queue's own thread.
  EventPtr DownTo(size_t count);

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::thread thread_;
  ExitHook at_exit_;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_COMPLETION_QUEUE_H_
