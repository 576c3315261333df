#include "runtime/communicator.h"

#include <algorithm>
#include <random>
#include <utility>

#include "runtime/device_threads.h"
#include "runtime/driver_device.h"

namespace tenon {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{100};
constexpr std::chrono::microseconds kBusyInterval{100};

}  // namespace

Era::Era() {
  std::random_device entropy;
  name_ = std::uniform_int_distribution<uint64_t>()(entropy);
}

std::shared_ptr<Era> Era::Current() {
  static auto* const mutex = new std::mutex;
  static auto* const current = new std::shared_ptr<Era>;
  const std::scoped_lock lock(*mutex);
  if (*current == nullptr || (*current)->failure()) current->reset(new Era);
  return *current;
}

void Era::End(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

Outcome Era::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Era::ThrowIfEnded() const {
  if (const Outcome ended = failure()) throw Error(*ended);
}

Era::Turn::Turn(Era& era, const void* run, std::span<const uint64_t> devices, uint64_t own)
    : era_(era), own_(own) {
  std::unique_lock lock(era.mutex_);
  const auto is_taken = [&](uint64_t device) { return era.turns_.contains(device); };
  while (true) {
    if (era.failure_) throw Error(*era.failure_);
    if (std::ranges::none_of(devices, is_taken)) {
      for (const uint64_t device : devices) era.turns_[device] = run;
      era.changed_.notify_all();
    }
    if (is_taken(own) && era.turns_[own] == run) return;
    era.changed_.wait(lock);
  }
}

Era::Turn::~Turn() {
  const std::scoped_lock lock(era_.mutex_);
  era_.turns_.erase(own_);
  era_.changed_.notify_all();
}

Communicator::Communicator(const TenonDriver& driver, TenonCommunicator* handle,
                           std::shared_ptr<Era> era, Patience patience)
    : driver_(driver), era_(std::move(era)), patience_(std::move(patience)), handle_(handle) {
  try {
    watcher_ = std::thread([this] { Watch(); });
  } catch (const std::exception&) {
    driver.communicator_abort(handle);
    throw;
  }
}

Communicator::~Communicator() {
  closed_.Complete();
  watcher_.join();
  if (handle_ == nullptr) return;
  (era_->failure() ? driver_.communicator_abort : driver_.communicator_destroy)(handle_);
}

void Communicator::RequireHandle() const {
  if (handle_ == nullptr) era_->ThrowIfEnded();
}

void Communicator::RequirePatience(Clock::time_point since) const {
  if (patience_) patience_(Clock::now() - since);
}

void Communicator::Submit(Stream& stream, const TenonCollective& collective,
                          const EventPtr& before) {
  ++queued_;
  if (before != nullptr) {
    before->OnComplete(
        [self = shared_from_this()](const Outcome&) { self->running_since_ = Clock::now(); });
  }
  // The stream first: whoever has it may be waiting for work that only an abort can end.
  stream.Use([&](TenonStream* queue) {
    const std::scoped_lock lock(mutex_);
    RequireHandle();
    return driver_.communicator_submit(handle_, queue, &collective);
  });
}

bool Communicator::IsBusy() {
  const std::scoped_lock lock(mutex_);
  RequireHandle();
  int32_t busy = 0;
  const TenonStatus status = driver_.communicator_query(handle_, &busy);
  if (status != TENON_OK) DriverDevice::Throw(driver_, status);
  return busy != 0;
}

void Communicator::WaitWhileBusy(const volatile int32_t* stop) {
  const Clock::time_point start = Clock::now();
  if (HappensSoon([&] { return !IsBusy(); })) return;
  while (IsBusy()) {
    // Members in this process are on their way, and an interrupt here would fail other runs too.
    if (patience_ && stop != nullptr && __atomic_load_n(stop, __ATOMIC_RELAXED) != 0) {
      Fail(Code::kCancelled, "The program was interrupted.");
    }
    RequirePatience(start);
    std::this_thread::sleep_for(kBusyInterval);
  }
}

EventPtr Communicator::Follow(const EventPtr& after) {
  auto verdict = std::make_shared<Event>();
  after->OnComplete([self = shared_from_this(), verdict](const Outcome& outcome) {
    self->running_since_ = Clock::time_point::max();
    if (outcome) self->era_->End(*outcome);
    self->Inspect();
    --self->queued_;
    verdict->Complete(self->era_->failure());
  });
  return verdict;
}

void Communicator::Inspect() {
  try {
    const Clock::time_point since = running_since_;
    if (since != Clock::time_point::max()) RequirePatience(since);
    IsBusy();
  } catch (const Error& error) {
    era_->End(error);
  }
}

void Communicator::Watch() {
  while (!era_->failure()) {
    if (closed_.WaitFor(kWatchInterval)) return;
    // An idle one is not asked, since its peers may have finished and gone.
    if (queued_ > 0) Inspect();
  }
  std::unique_lock lock(mutex_);
  TenonCommunicator* const handle = std::exchange(handle_, nullptr);
  lock.unlock();
  driver_.communicator_abort(handle);
}

std::shared_ptr<Communicator> Communicators::Find(const std::vector<Identity>& members) {
  const std::scoped_lock lock(mutex_);
  const auto found = kept_.find(members);
  return found != kept_.end() ? found->second : nullptr;
}

void Communicators::Keep(const std::vector<Identity>& members,
                         std::shared_ptr<Communicator> communicator) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(kept_, [](const auto& entry) { return entry.second->era().failure().has_value(); });
  kept_[members] = std::move(communicator);
}

}  // namespace tenon
