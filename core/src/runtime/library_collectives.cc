#include "runtime/library_collectives.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "base/error.h"
#include "runtime/driver_table.h"
#include "runtime/peers.h"

namespace tenon {
namespace {

constexpr std::chrono::milliseconds kJoinPollInterval{1};
constexpr size_t kMaxCauseBytes = 1024;

// What a member says before a collective.
struct Intent {
  Identity identity;
  uint64_t has_library;
  std::array<uint64_t, 4> request;
};

// Each member's `own`, by way of the hosts.
template <typename T>
std::vector<T> FromAllMembers(const Collective& collective, const Seat& seat, T own,
                              const volatile int32_t* stop) {
  std::vector<T> all(collective.GroupOf(seat.rank).size());
  collective.GatherOnHost(seat, &own, sizeof own, all.data(), stop);
  return all;
}

bool OffersCollectives(const TenonDriver& driver) {
  return Offers(driver, &TenonDriver::collective_library) &&
         Offers(driver, &TenonDriver::communicator_destroy);
}

std::optional<TenonElement> SummedAs(const ElementType& element) {
  if (element.name == "float32") return TENON_FLOAT32;
  if (element.name == "float64") return TENON_FLOAT64;
  if (element.name == "int32" || element.name == "uint32") return TENON_UINT32;
  if (element.name == "int64" || element.name == "uint64") return TENON_UINT64;
  return std::nullopt;
}

// Empty if a driver cannot be asked for it.
std::optional<TenonCollective> RequestFor(const Collective& collective, size_t members,
                                          std::span<void* const> addresses) {
  const ArrayType& type = collective.TypeOf(0);
  if (members == 1 || type.bytes() == 0) return std::nullopt;
  const auto request = [&](TenonCollectiveKind kind, TenonElement element, size_t count) {
    return TenonCollective{
        sizeof(TenonCollective), kind, element, count, addresses[0], addresses[1]};
  };
  const auto sum = [&](TenonCollectiveKind kind, size_t parts) -> std::optional<TenonCollective> {
    const std::optional<TenonElement> element = SummedAs(type.element());
    const size_t part_unit = parts * type.element().bytes();
    if (!element || type.bytes() % part_unit != 0) return std::nullopt;
    return request(kind, *element, type.bytes() / part_unit);
  };
  switch (collective.kind()) {
    case Collective::Kind::kAllReduce:
      return sum(TENON_ALL_REDUCE, 1);
    case Collective::Kind::kReduceScatter:
      return sum(TENON_REDUCE_SCATTER, members);
    case Collective::Kind::kAllGather:
      return request(TENON_ALL_GATHER, TENON_BYTE, type.bytes());
    case Collective::Kind::kAllToAll:
      return request(TENON_ALL_TO_ALL, TENON_BYTE, type.bytes() / members);
    case Collective::Kind::kPermute:
      return request(TENON_PERMUTE, TENON_BYTE, type.bytes());
    default:
      return std::nullopt;
  }
}

uint64_t Fingerprint(std::span<const int32_t> sources) {
  constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  uint64_t mixed = 0;
  for (const int32_t source : sources) mixed = (mixed + source + 2) * kOddMultiplier;
  return mixed;
}

Patience PatienceWith(const Group& group, const Placement* placement, std::string_view library) {
  if (placement == nullptr) return nullptr;
  Peers* const peers = placement->peers;
  std::set<int> others;
  for (const int32_t rank : group) others.insert(placement->ranks[rank].process);
  others.erase(peers->index());
  if (others.empty()) return nullptr;
  std::string complaint = Concat("A collective of ", library,
                                 " did not end within TENON_PEER_TIMEOUT. It was waiting for: ");
  for (const int process : others) {
    Append(complaint, peers->NameOf(process), process == *others.rbegin() ? "." : ", ");
  }
  return [peers, complaint](std::chrono::duration<double> waited) {
    peers->ThrowIfFailed();
    if (waited > peers->timeout()) Fail(Code::kUnavailable, complaint);
  };
}

// One member's attempt to join. A failure is kept, not thrown, so that the others can be told.
class JoinAttempt {
 public:
  enum class State : uint8_t { kBusy, kJoined, kFailed };
  using Cause = std::array<char, kMaxCauseBytes>;

  explicit JoinAttempt(const DriverDevice& device)
      : device_(device), handle_(nullptr, device.driver().communicator_abort) {}

  State state() const { return state_; }
  const Cause& cause() const { return cause_; }
  TenonCommunicator* Release() { return handle_.release(); }

  // Empty if that fails.
  std::optional<TenonGroupId> MakeId() {
    TenonGroupId id{};
    Try([&] { device_.Check(device_.driver().group_id(device_.handle(), &id)); });
    return state_ != State::kFailed ? std::optional(id) : std::nullopt;
  }

  void Start(const TenonGroupId& id, int32_t members, int32_t member) {
    Try([&] {
      TenonCommunicator* handle = nullptr;
      device_.Check(
          device_.driver().communicator_join(device_.handle(), &id, members, member, &handle));
      handle_.reset(handle);
    });
  }

  void Poll(const Patience& patience) {
    if (state_ != State::kBusy || handle_ == nullptr) return;
    Try([&] {
      int32_t busy = 0;
      device_.Check(device_.driver().communicator_query(handle_.get(), &busy));
      if (busy == 0) {
        state_ = State::kJoined;
      } else if (patience) {
        patience(std::chrono::steady_clock::now() - start_);
      }
    });
  }

 private:
  template <typename Step>
  void Try(Step step) {
    try {
      step();
    } catch (const Error& error) {
      state_ = State::kFailed;
      std::string_view(error.what()).copy(cause_.data(), cause_.size() - 1);
    }
  }

  const DriverDevice& device_;
  std::unique_ptr<TenonCommunicator, void (*)(TenonCommunicator*)> handle_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  State state_ = State::kBusy;
  Cause cause_{};
};

// The groups that this process's devices failed to join. Thread-safe.
class FailedJoins {
 public:
  static FailedJoins& Get() {
    static auto* const instance = new FailedJoins;
    return *instance;
  }

  bool Contains(uint64_t device, const std::vector<Identity>& members) {
    const std::scoped_lock lock(mutex_);
    return groups_.contains({device, members});
  }

  // Prints each notice only once.
  void Add(uint64_t device, const std::vector<Identity>& members, const std::string& notice) {
    const std::scoped_lock lock(mutex_);
    groups_.emplace(device, members);
    if (notices_.insert(notice).second) static_cast<void>(std::fputs(notice.c_str(), stderr));
  }

 private:
  std::mutex mutex_;
  std::set<std::pair<uint64_t, std::vector<Identity>>> groups_;
  std::set<std::string> notices_;
};

// Drivers have no fill, so a few zeros from the host are doubled on the device.
void FillWithZeros(const Device::Lease& lease, void* memory, size_t size) {
  static constexpr std::array<std::byte, 4096> kZeros{};
  lease.copies().ToDevice(memory, kZeros.data(), std::min(size, kZeros.size()));
  for (size_t done = kZeros.size(); done < size; done *= 2) {
    lease.stream().Copy(TENON_COPY_ON_DEVICE, static_cast<std::byte*>(memory) + done, memory,
                        std::min(done, size - done));
  }
}

}  // namespace

bool LibraryCollectives::Queue(const Collective& collective, std::span<void* const> addresses) {
  const TenonDriver& driver = device_.driver();
  if (!OffersCollectives(driver)) return false;
  const Group& group = collective.GroupOf(seat_.rank);
  std::optional<TenonCollective> request = RequestFor(collective, group.size(), addresses);
  if (!request) return false;
  std::vector<int32_t> sources;
  if (request->kind == TENON_PERMUTE) {
    for (const int32_t rank : group) sources.push_back(std::max(collective.SourceOf(rank), -1));
    request->sources = sources.data();
  }

  if (era_ == nullptr) era_ = Era::Current();
  era_->ThrowIfEnded();
  const Intent own{{era_->name(), device_.communicators().device()},
                   driver.collective_library(device_.handle()) != nullptr ? 1U : 0U,
                   {request->kind, request->element, request->count, Fingerprint(sources)}};
  const std::vector<Intent> intents = FromAllMembers(collective, seat_, own, stop_);
  if (!std::ranges::all_of(intents, &Intent::has_library)) return false;
  std::vector<Identity> members;
  for (const Intent& intent : intents) {
    if (intent.request != own.request) Fail(Code::kFailedPrecondition, kDifferentCollectives);
    members.push_back(intent.identity);
  }
  if (!Submit(collective, *request, members)) return false;
  if (request->kind == TENON_PERMUTE && collective.SourceOf(seat_.rank) < 0) {
    FillWithZeros(lease_, request->to, request->count);
  }
  return true;
}

bool LibraryCollectives::Submit(const Collective& collective, const TenonCollective& request,
                                const std::vector<Identity>& members) {
  std::vector<uint64_t> here;
  for (const Identity& member : members) {
    if (member.era == era_->name()) here.push_back(member.device);
  }
  const Era::Turn turn(*era_, seat_.team, here, device_.communicators().device());
  // Others may have queued their parts by now, and only an abort frees them.
  try {
    std::shared_ptr<Communicator> communicator = device_.communicators().Find(members);
    if (communicator == nullptr) communicator = Join(collective, members);
    if (communicator == nullptr) return false;
    const EventPtr before = communicator->spans_processes() ? lease_.Mark() : nullptr;
    communicator->Submit(lease_.stream(), request, before);
    communicator->WaitWhileBusy(stop_);
    verdict_ = communicator->Follow(lease_.Mark());
  } catch (const Error& error) {
    era_->End(error);
  } catch (const std::exception& error) {
    era_->End({Code::kInternal, error.what()});
  }
  era_->ThrowIfEnded();
  return true;
}

std::shared_ptr<Communicator> LibraryCollectives::Join(const Collective& collective,
                                                       const std::vector<Identity>& members) {
  using State = JoinAttempt::State;
  const uint64_t device = device_.communicators().device();
  if (FailedJoins::Get().Contains(device, members)) return nullptr;
  const std::string_view library = device_.driver().collective_library(device_.handle());
  const Group& group = collective.GroupOf(seat_.rank);
  const auto member = static_cast<int32_t>(std::ranges::find(group, seat_.rank) - group.begin());
  Patience patience = PatienceWith(group, seat_.placement, library);

  JoinAttempt attempt(device_);
  const std::optional<TenonGroupId> id =
      FromAllMembers(collective, seat_, member == 0 ? attempt.MakeId() : std::nullopt, stop_)[0];
  if (id) attempt.Start(*id, static_cast<int32_t>(group.size()), member);
  // The library may never tell the others that one member has failed, so the hosts do.
  while (true) {
    attempt.Poll(patience);
    const std::vector<State> states = FromAllMembers(collective, seat_, attempt.state(), stop_);
    if (const auto failed = std::ranges::find(states, State::kFailed); failed != states.end()) {
      const auto causes = FromAllMembers(collective, seat_, attempt.cause(), stop_);
      FailedJoins::Get().Add(device, members,
                             Concat("Tenon: A group of devices could not join in ", library,
                                    ", so its collectives go through the host. ",
                                    causes[failed - states.begin()].data(), "\n"));
      return nullptr;
    }
    if (std::ranges::find(states, State::kBusy) == states.end()) break;
    if (__atomic_load_n(stop_, __ATOMIC_RELAXED) != 0) {
      Fail(Code::kCancelled, "The program was interrupted.");
    }
    std::this_thread::sleep_for(kJoinPollInterval);
  }
  auto communicator = std::make_shared<Communicator>(device_.driver(), attempt.Release(), era_,
                                                     std::move(patience));
  device_.communicators().Keep(members, communicator);
  return communicator;
}

}  // namespace tenon
