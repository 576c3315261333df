#include "runtime/library_collectives.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "base/error.h"
#include "runtime/peers.h"

namespace tenon {
namespace {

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
  return driver.struct_size > offsetof(TenonDriver, communicator_destroy) &&
         driver.collective_library != nullptr;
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

// Drivers have no fill, so a few zeros from the host are doubled on the device.
void FillWithZeros(Stream& stream, void* memory, size_t size) {
  static constexpr std::array<std::byte, 4096> kZeros{};
  stream.Copy(TENON_COPY_TO_DEVICE, memory, kZeros.data(), std::min(size, kZeros.size()));
  for (size_t done = kZeros.size(); done < size; done *= 2) {
    stream.Copy(TENON_COPY_ON_DEVICE, static_cast<std::byte*>(memory) + done, memory,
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
  Submit(collective, *request, members);
  if (request->kind == TENON_PERMUTE && collective.SourceOf(seat_.rank) < 0) {
    FillWithZeros(lease_.stream(), request->to, request->count);
  }
  return true;
}

void LibraryCollectives::Submit(const Collective& collective, const TenonCollective& request,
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
}

std::shared_ptr<Communicator> LibraryCollectives::Join(const Collective& collective,
                                                       const std::vector<Identity>& members) {
  const TenonDriver& driver = device_.driver();
  const Group& group = collective.GroupOf(seat_.rank);
  const auto member = static_cast<int32_t>(std::ranges::find(group, seat_.rank) - group.begin());
  TenonGroupId id{};
  if (member == 0) device_.Check(driver.group_id(device_.handle(), &id));
  id = FromAllMembers(collective, seat_, id, stop_)[0];

  Patience patience =
      PatienceWith(group, seat_.placement, driver.collective_library(device_.handle()));
  TenonCommunicator* handle = nullptr;
  device_.Check(driver.communicator_join(device_.handle(), &id, static_cast<int32_t>(group.size()),
                                         member, &handle));
  auto communicator = std::make_shared<Communicator>(driver, handle, era_, std::move(patience));
  device_.communicators().Keep(members, communicator);
  communicator->WaitWhileBusy(stop_);
  return communicator;
}

}  // namespace tenon
