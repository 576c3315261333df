#include "runtime/completion_queue.h"

#include <atomic>
#include <deque>
#include <utility>

namespace tenon {

struct CompletionQueue::State {
  struct Entry {
    DriverEvent marker;
    InFlight work;
    EventPtr event;
  };

  void Run() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return closed || !entries.empty(); });
      if (entries.empty()) return;
      Entry entry = std::move(entries.front());
      entries.pop_front();
      if (!counted.empty() && counted.front() == entry.event) counted.pop_front();
      lock.unlock();
      Finish(entry);
    }
  }

  void Finish(Entry& entry) {
    Outcome outcome;
    try {
      device->Check(device->driver().event_wait(entry.marker.get()));
      for (StagedChunk& chunk : entry.work.copies) chunk.Finish();
      for (const EventPtr& input : entry.work.inputs) Await(input);
    } catch (const Error& error) {
      outcome = error;
    }
    // Freed first, so that whoever waits for the event finds the memory available.
    entry.work = {};
    entry.marker.reset();
    --unfinished;
    entry.event->Complete(std::move(outcome));
  }

  void Flush() {
    std::unique_lock lock(mutex);
    const EventPtr last = newest;
    lock.unlock();
    if (last != nullptr) last->Wait();
  }

  std::shared_ptr<DriverDevice> device;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Entry> entries;
  std::deque<EventPtr> counted;  // the events of the entries that are not uploads
  std::atomic<size_t> unfinished = 0;
  EventPtr newest;
  bool closed = false;
};

CompletionQueue::CompletionQueue(std::shared_ptr<DriverDevice> device)
    : state_(std::make_shared<State>()),
      at_exit_(ExitStage::kFinishWork, [state = state_] { state->Flush(); }) {
  state_->device = std::move(device);
  thread_ = std::thread([state = state_] { state->Run(); });
}

CompletionQueue::~CompletionQueue() {
  {
    const std::scoped_lock lock(state_->mutex);
    state_->closed = true;
  }
  state_->changed.notify_one();
  // An event's callback may destroy the client.
  if (thread_.get_id() == std::this_thread::get_id()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

EventPtr CompletionQueue::Add(DriverEvent marker, InFlight work) {
  auto event = std::make_shared<Event>();
  const std::scoped_lock lock(state_->mutex);
  state_->entries.push_back({std::move(marker), std::move(work), event});
  ++state_->unfinished;
  state_->newest = event;
  state_->changed.notify_one();
  if (!state_->entries.back().work.is_upload) state_->counted.push_back(event);
  return event;
}

void CompletionQueue::Flush() {
  if (thread_.get_id() != std::this_thread::get_id()) state_->Flush();
}

bool CompletionQueue::HasWork() const { return state_->unfinished > 0; }

EventPtr CompletionQueue::DownTo(size_t count) {
  if (thread_.get_id() == std::this_thread::get_id()) return nullptr;
  const std::scoped_lock lock(state_->mutex);
  const std::deque<EventPtr>& counted = state_->counted;
  return counted.size() > count ? counted[counted.size() - count - 1] : nullptr;
}

}  // namespace tenon
