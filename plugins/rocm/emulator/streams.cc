// Streams and events. Work runs as late as it may, so that a missing wait gives a wrong answer.
#include <deque>
#include <utility>

#include "standin.h"

namespace standin {

struct Stream {
  // Runs the work that was queued before `position`.
  void RunUntil(uint64_t position) {
    while (finished < position) {
      const std::function<void()> work = std::move(queue.front());
      queue.pop_front();
      ++finished;
      try {
        if (!lost) work();
      } catch (const isa::Fault& fault) {
        Report(fault.what());
        faulted = true;
      }
    }
  }

  // Unlike a real device this one recovers from a fault, so that a run can show several.
  void Wait(uint64_t position) {
    RunUntil(position);
    if (std::exchange(faulted, false) || lost) throw Failure{kLaunchFailure};
  }

  uint64_t End() const { return finished + queue.size(); }

  static inline bool lost = false;
  int device = CurrentDevice();
  std::deque<std::function<void()>> queue;
  uint64_t finished = 0;
  bool faulted = false;
};

namespace {

struct Event {
  int device = CurrentDevice();
  std::shared_ptr<Stream> stream;  // Null until it is recorded.
  uint64_t position = 0;
  bool queried = false;
};

Handles<Stream> streams("stream");
Handles<Event> events("event");

}  // namespace

void LoseDevices() { Stream::lost = true; }
int DeviceOf(Stream* stream) { return streams[stream]->device; }

void Enqueue(Stream* stream, std::function<void()> work) {
  if (Stream::lost) throw Failure{kLaunchFailure};
  streams[stream]->queue.push_back(std::move(work));
}

void FinishStream(Stream* stream) { streams[stream]->Wait(streams[stream]->End()); }

void FinishDevice(int device) {
  for (const auto& [stream, owner] : streams) {
    if (stream->device == device) stream->RunUntil(stream->End());
  }
}

STANDIN_EXPORT Result hipStreamCreateWithFlags(Stream** stream, unsigned /*flags*/) {
  return Call([&] { *stream = streams.Add(std::make_shared<Stream>()); });
}

STANDIN_EXPORT Result hipStreamSynchronize(Stream* stream) {
  return Call([&] { FinishStream(stream); });
}

STANDIN_EXPORT Result hipStreamWaitEvent(Stream* stream, Event* event, unsigned /*flags*/) {
  return Call([&] {
    Enqueue(stream, [recorded = *events[event]] {
      if (recorded.stream) recorded.stream->RunUntil(recorded.position);
    });
  });
}

STANDIN_EXPORT Result hipStreamDestroy(Stream* stream) {
  return Call([&] {
    streams[stream]->RunUntil(streams[stream]->End());
    streams.Remove(stream);
  });
}

STANDIN_EXPORT Result hipEventCreateWithFlags(Event** event, unsigned /*flags*/) {
  return Call([&] { *event = events.Add(std::make_shared<Event>()); });
}

STANDIN_EXPORT Result hipEventRecord(Event* event, Stream* stream) {
  return Call([&] {
    if (events[event]->device != DeviceOf(stream)) {
      Misuse("an event is recorded on another device's stream", kInvalidHandle);
    }
    *event = {event->device, streams[stream], stream->End()};
  });
}

// Work that is still queued is not ready the first time that it is asked after.
STANDIN_EXPORT Result hipEventQuery(Event* event) {
  return Call([&] {
    if (!events[event]->stream) return;
    if (event->stream->finished < event->position && !std::exchange(event->queried, true)) {
      throw Failure{kNotReady};
    }
    event->stream->Wait(event->position);
  });
}

STANDIN_EXPORT Result hipEventSynchronize(Event* event) {
  return Call([&] {
    if (events[event]->stream) event->stream->Wait(event->position);
  });
}

STANDIN_EXPORT Result hipEventDestroy(Event* event) {
  return Call([&] { events.Remove(event); });
}

}  // namespace standin
