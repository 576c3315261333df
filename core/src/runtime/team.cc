#include "runtime/team.h"

#include <algorithm>

#include "runtime/collective.h"
#include "runtime/device_threads.h"

namespace tenon {

void Team::Meet(const Group& group, size_t member, const Share& share, bool is_brief,
                const Work& work, const volatile int32_t* stop) {
  Lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  Meeting& meeting = meetings_[group];
  meeting.shares.resize(group.size());
  meeting.shares[member] = share;
  if (ArrivesLast(meeting)) {
    const auto agrees = [&](const Share& other) {
      return other.collective->Matches(*share.collective);
    };
    if (!std::ranges::all_of(meeting.shares, agrees)) {
      Abort({Code::kFailedPrecondition, kDifferentCollectives});
      Fail(Code::kFailedPrecondition, kDifferentCollectives);
    }
    for (size_t i = 0; is_brief && i < group.size(); ++i) work(meeting.shares, i);
    Release(meeting);
  } else {
    const uint64_t round = meeting.round;
    lock.unlock();
    if (HappensSoon([&] { return meeting.round != round; }) && is_brief) return;
    lock.lock();
    while (meeting.round == round) {
      if (stop != nullptr && __atomic_load_n(stop, __ATOMIC_RELAXED) != 0) {
        Abort({Code::kCancelled, "The program was interrupted."});
      }
      if (failure_) throw Error(*failure_);
      changed_.wait_for(lock, std::chrono::milliseconds(50));
    }
  }
  if (is_brief) return;

  // The others now use this device's memory, so nothing may end the second wait early.
  lock.unlock();
  work(meeting.shares, member);
  lock.lock();
  if (ArrivesLast(meeting)) return Release(meeting);
  const auto released = [&, round = meeting.round.load()] { return meeting.round != round; };
  lock.unlock();
  if (HappensSoon(released)) return;
  lock.lock();
  changed_.wait(lock, released);
}

void Team::Leave(const Outcome& outcome) {
  const std::scoped_lock lock(mutex_);
  if (outcome) return Abort(*outcome);
  --running_;
  FailIfStuck();
}

bool Team::ArrivesLast(Meeting& meeting) {
  if (++meeting.arrived == meeting.shares.size()) return true;
  --running_;
  ++waiting_;
  FailIfStuck();
  return false;
}

void Team::Release(Meeting& meeting) {
  running_ += meeting.arrived - 1;
  waiting_ -= meeting.arrived - 1;
  meeting.arrived = 0;
  ++meeting.round;
  changed_.notify_all();
}

void Team::FailIfStuck() {
  if (running_ > 0 || waiting_ == 0) return;
  Abort({Code::kFailedPrecondition,
         "Some devices wait in a collective that the others of their group never reach. They must "
         "take the same way through the branches and loops that hold one."});
}

void Team::Abort(const Error& error) {
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

}  // namespace tenon
