#include "runtime/collective.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "runtime/remote_collective.h"
#include "runtime/staging.h"
#include "runtime/sums.h"

namespace tenon {
namespace {

using Kind = Collective::Kind;

constexpr std::array<std::string_view, 7> kKindNames = {
    "rank",           "all_gather", "all_to_all",       "all_reduce",
    "reduce_scatter", "permute",    "ragged_all_to_all"};
constexpr size_t kMaxRanks = 1 << 16;
// Below this many bytes in all, one thread is done before a second could be woken.
constexpr size_t kBriefBytes = 128 << 10;

void RequireOfCollective(bool holds, std::string_view problem) {
  if (!holds) Fail(Code::kInvalidArgument, "Malformed Tenon program: a collective ", problem, ".");
}

std::vector<int32_t> IntegersOf(const CustomCall& call, std::string_view name) {
  const std::string_view data = call.AttributeData(name);
  std::vector<int32_t> integers(data.size() / sizeof(int32_t));
  data.copy(reinterpret_cast<char*>(integers.data()), integers.size() * sizeof(int32_t));
  return integers;
}

Kind KindOf(const CustomCall& call) {
  const auto* const found = std::ranges::find(kKindNames, call.AttributeData("kind"));
  RequireOfCollective(found != kKindNames.end(), "is of an unknown kind");
  return static_cast<Kind>(found - kKindNames.begin());
}

void CopyBytes(std::byte* to, const std::byte* from, size_t size) {
  if (size > 0 && to != from) std::memcpy(to, from, size);
}

// A row of a ragged exchange's table. What lies outside either array is not copied.
struct Slice {
  int64_t from_byte;
  int64_t to_byte;
  int64_t size;
};

}  // namespace

Collective::Collective(const CustomCall& call, size_t devices) : call_(call), kind_(KindOf(call)) {
  size_t operands = kind_ == Kind::kRaggedAllToAll ? 3 : 1;
  if (kind_ == Kind::kRank) operands = 0;
  RequireOfCollective(call.operands.size() == operands && call.results.size() == 1,
                      "has the wrong number of buffers");
  ReadGroups(devices);
  CheckSizes();
}

void Collective::ReadGroups(size_t devices) {
  const std::vector<int32_t> ranks = IntegersOf(call_, "groups");
  const std::vector<int32_t> size = IntegersOf(call_, "group_size");
  RequireOfCollective(devices <= kMaxRanks && ranks.size() == devices && size.size() == 1 &&
                          size[0] > 0 && devices % size[0] == 0,
                      "has groups that do not divide the devices");
  places_.assign(devices, {devices, 0});
  for (const int32_t rank : ranks) {
    if (groups_.empty() || std::ssize(groups_.back()) == size[0]) groups_.emplace_back();
    RequireOfCollective(static_cast<size_t>(rank) < devices && places_[rank].group == devices,
                        "does not name each device once");
    places_[rank] = {groups_.size() - 1, groups_.back().size()};
    groups_.back().push_back(rank);
  }
  sources_ = IntegersOf(call_, "sources");
  RequireOfCollective(sources_.size() == (kind_ == Kind::kPermute ? devices : 0) &&
                          std::ranges::all_of(sources_, [&](int32_t x) { return x < size[0]; }),
                      "has sources that are not in their groups");
}

void Collective::CheckSizes() const {
  const size_t members = groups_[0].size();
  const size_t in = TypeOf(0).bytes();
  const size_t out = call_.results[0].type.bytes();
  bool fits = in == out;
  if (kind_ == Kind::kRank) fits = out == sizeof(int32_t);
  if (kind_ == Kind::kAllGather) fits = out % members == 0 && out / members == in;
  if (kind_ == Kind::kReduceScatter) fits = in % members == 0 && in / members == out;
  if (kind_ == Kind::kAllToAll) fits = fits && in % members == 0;
  if (kind_ == Kind::kRaggedAllToAll) {
    fits = TypeOf(1).bytes() == out && TypeOf(2).bytes() % (members * sizeof(Slice)) == 0;
  }
  RequireOfCollective(fits, "has buffers whose sizes do not fit together");
  if (kind_ == Kind::kAllReduce || kind_ == Kind::kReduceScatter) {
    const ElementType& element = TypeOf(0).element();
    RequireOfCollective(CanSum(element) && &element == &TypeOf(1).element(), "cannot sum its type");
  }
}

const ArrayType& Collective::TypeOf(size_t buffer) const { return BufferType(call_, buffer); }

bool Collective::Matches(const Collective& other) const {
  const auto same_type = [](const Operand& a, const Operand& b) { return a.type == b.type; };
  return &call_ == &other.call_ ||
         (kind_ == other.kind_ && sources_ == other.sources_ &&
          std::ranges::equal(call_.operands, other.call_.operands, same_type) &&
          same_type(call_.results[0], other.call_.results[0]));
}

void Collective::Run(const Seat& seat, const Device::Lease& lease, std::span<void* const> addresses,
                     const volatile int32_t* stop) const {
  Stream& stream = lease.stream();
  if (kind_ == Kind::kRank) {
    lease.copies().ToDevice(addresses[0], &seat.rank, sizeof(int32_t));
  } else if (stream.device()->has_host_memory()) {
    stream.Synchronize();
    RunOnHost(seat, addresses, stop);
  } else {
    WithHostCopies(call_, stream, addresses,
                   [&](std::span<void* const> copies) { RunOnHost(seat, copies, stop); });
  }
}

void Collective::GatherOnHost(const Seat& seat, void* own, size_t size, void* all,
                              const volatile int32_t* stop) const {
  const auto bytes = [](size_t count) {
    return Operand{{ElementType::Named("uint8"), std::array{static_cast<int64_t>(count)}}};
  };
  CustomCall gather{call_.index, call_.target, {bytes(size)}, {bytes(size * groups_[0].size())}};
  gather.attributes = {{.name = "group_size", .data = call_.AttributeData("group_size")},
                       {.name = "groups", .data = call_.AttributeData("groups")},
                       {.name = "kind", .data = "all_gather"}};
  Collective(gather, places_.size()).RunOnHost(seat, std::array{own, all}, stop);
}

void Collective::RunOnHost(const Seat& seat, std::span<void* const> addresses,
                           const volatile int32_t* stop) const {
  Share share{this, {}};
  std::ranges::transform(addresses, share.buffers.begin(),
                         [](void* address) { return static_cast<std::byte*>(address); });
  const Place place = places_[seat.rank];
  const Group& group = groups_[place.group];
  if (seat.placement != nullptr && RemoteCollective::IsNeeded(group, *seat.placement)) {
    return RemoteCollective(call_, kind_, group, sources_, *seat.placement, stop).Run(seat, share);
  }
  if (group.size() == 1) return DoPart({&share, 1}, group, 0);
  const size_t bytes = std::max(TypeOf(0).bytes(), call_.results[0].type.bytes());
  const auto work = [this, &group](std::span<const Share> shares, size_t member) {
    DoPart(shares, group, member);
  };
  seat.team->Meet(group, place.member, share, bytes <= kBriefBytes / group.size(), work, stop);
}

void Collective::DoPart(std::span<const Share> shares, const Group& group, size_t member) const {
  const size_t in = TypeOf(0).bytes();
  const size_t out = call_.results[0].type.bytes();
  const size_t part = out / group.size();
  std::byte* const result = shares[member].buffers[call_.operands.size()];
  switch (kind_) {
    case Kind::kAllGather:
    case Kind::kAllToAll:
      for (size_t i = 0; i < shares.size(); ++i) {
        const size_t start = kind_ == Kind::kAllToAll ? member * part : 0;
        CopyBytes(result + (i * part), shares[i].buffers[0] + start, part);
      }
      return;
    case Kind::kAllReduce: {
      // Each member sums one stretch for all, so all get the same bits.
      const size_t stretch = AlignUp(part + 1);
      const size_t start = std::min(member * stretch, in);
      return SumShares(TypeOf(0).element(), shares, start, std::min(stretch, in - start), shares,
                       start);
    }
    case Kind::kReduceScatter:
      return SumShares(TypeOf(0).element(), shares, member * out, out, shares.subspan(member, 1),
                       0);
    case Kind::kPermute:
      if (const int32_t source = sources_[group[member]]; source >= 0) {
        CopyBytes(result, shares[source].buffers[0], out);
      } else {
        std::fill_n(result, out, std::byte{0});
      }
      return;
    case Kind::kRaggedAllToAll: {
      CopyBytes(result, shares[member].buffers[1], out);
      const size_t count = TypeOf(2).bytes() / sizeof(Slice) / group.size();
      for (const Share& sender : shares) {
        const auto* const table = reinterpret_cast<const Slice*>(sender.buffers[2]);
        for (const Slice& slice : std::span(table + (member * count), count)) {
          const auto from = static_cast<size_t>(slice.from_byte);
          const auto to = static_cast<size_t>(slice.to_byte);
          if (from > in || to > out || slice.size <= 0) continue;
          CopyBytes(result + to, sender.buffers[0] + from,
                    std::min({static_cast<size_t>(slice.size), in - from, out - to}));
        }
      }
      return;
    }
    case Kind::kRank:
      return;
  }
}

}  // namespace tenon
