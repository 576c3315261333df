// A driver's communicators: their order of use, and their end when something fails.
#ifndef TENON_RUNTIME_COMMUNICATOR_H_
#define TENON_RUNTIME_COMMUNICATOR_H_

#include <atomic>
#include <chrono>
#include <compare>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "runtime/event.h"
#include "tenon/driver.h"

namespace tenon {

class Stream;

// The time between two failures of this process's communicators. A failure aborts them all, since
// any may be waiting for the one that failed, or passing on what it left. Thread-safe.
class Era {
 public:
  static std::shared_ptr<Era> Current();

  // Differs among processes, and from one era to the next.
  uint64_t name() const { return name_; }
  // Only the first failure counts.
  void End(const Error& error);
  Outcome failure() const;
  void ThrowIfEnded() const;

  // A device's right to submit one collective. The members of a group get theirs at one moment, so
  // two devices never hold two collectives in opposite orders.
  class Turn {
   public:
    // Each of `devices`, which are this process's members, must take a turn for the same `run`.
    Turn(Era& era, const void* run, std::span<const uint64_t> devices, uint64_t own);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Era& era_;
    uint64_t own_;
  };

 private:
  Era();

  uint64_t name_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, const void*> turns_;  // the run that has each busy device
  Outcome failure_;
};

// Is told how long a wait for other processes has lasted, and throws to end it.
using Patience = std::function<void(std::chrono::duration<double>)>;

// One device's membership of a group. A thread of its own aborts it when its era ends.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // Owns `handle`. `patience` is empty if all members are in this process.
  Communicator(const TenonDriver& driver, TenonCommunicator* handle, std::shared_ptr<Era> era,
               Patience patience);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  const Era& era() const { return *era_; }
  bool spans_processes() const { return patience_ != nullptr; }
  // The wait for other processes is counted from the mark `before`, which may be null.
  void Submit(Stream& stream, const TenonCollective& collective, const EventPtr& before);
  // Waits for the join, or until the latest collective is on its stream.
  void WaitWhileBusy(const volatile int32_t* stop);
  // Each submission needs this, with a mark after it. The result fails if the collective did: an
  // aborted one looks finished to its stream.
  EventPtr Follow(const EventPtr& after);

 private:
  using Clock = std::chrono::steady_clock;

  bool IsBusy();
  void RequireHandle() const;
  void RequirePatience(Clock::time_point since) const;
  void Inspect();
  void Watch();

  const TenonDriver& driver_;
  std::shared_ptr<Era> era_;
  Patience patience_;
  std::mutex mutex_;
  TenonCommunicator* handle_;  // null once aborted
  std::atomic<size_t> queued_ = 0;
  std::atomic<Clock::time_point> running_since_ = Clock::time_point::max();
  Event closed_;
  std::thread watcher_;
};

// A device in one era, among those of all processes.
struct Identity {
  uint64_t era;
  uint64_t device;
  auto operator<=>(const Identity&) const = default;
};

// The communicators of one device, by their members. Thread-safe.
class Communicators {
 public:
  uint64_t device() const { return device_; }
  std::shared_ptr<Communicator> Find(const std::vector<Identity>& members);
  // Also drops those whose era has ended.
  void Keep(const std::vector<Identity>& members, std::shared_ptr<Communicator> communicator);

 private:
  static inline std::atomic<uint64_t> devices_ = 0;

  uint64_t device_ = ++devices_;
  std::mutex mutex_;
  std::map<std::vector<Identity>, std::shared_ptr<Communicator>> kept_;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_COMMUNICATOR_H_
