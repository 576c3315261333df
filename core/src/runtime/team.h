#ifndef TENON_RUNTIME_TEAM_H_
#define TENON_RUNTIME_TEAM_H_

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/event.h"

namespace tenon {

class Collective;

// Ranks, in the order of their parts. A device's rank is its replica * partitions + its partition.
using Group = std::vector<int32_t>;

// What one device brings to a collective: its operands and then its result, in host memory.
struct Share {
  const Collective* collective = nullptr;
  std::array<std::byte*, 4> buffers{};
};

// This process's devices in one run of a program. Each has a thread.
class Team {
 public:
  // Does the part of the group's member with that position. It must not throw.
  using Work = std::function<void(std::span<const Share> shares, size_t member)>;

  explicit Team(size_t devices) : running_(devices) {}

  // Waits for all of `group`, and returns once every member's work is done. If `is_brief`, the last
  // to come does it all, which saves a second wait.
  void Meet(const Group& group, size_t member, const Share& share, bool is_brief, const Work& work,
            const volatile int32_t* stop);
  // Each device must call this once. A failure ends the waits of the others.
  void Leave(const Outcome& outcome);
  // The first, which caused the others. Read it once all have left.
  const Outcome& failure() const { return failure_; }

 private:
  struct Meeting {
    std::vector<Share> shares;
    size_t arrived = 0;
    std::atomic<uint64_t> round = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  bool ArrivesLast(Meeting& meeting);
  void Release(Meeting& meeting);
  void FailIfStuck();
  void Abort(const Error& error);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Group, Meeting> meetings_;
  size_t running_;  // devices that have not left, and do not wait for one that has yet to come
  size_t waiting_ = 0;
  Outcome failure_;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_TEAM_H_
