#include "runtime/remote_collective.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "runtime/staging.h"
#include "runtime/sums.h"

namespace tenon {
namespace {

// Up to this much from all the others, a sum is quicker as one exchange than as two that move less.
constexpr size_t kOneExchangeBytes = 256 << 10;

// A row of a ragged exchange's table.
struct Row {
  uint64_t from_byte;
  uint64_t to_byte;
  int64_t size;

  // Leaves out what lies outside either array.
  size_t SizeWithin(size_t in, size_t out) const {
    if (from_byte > in || to_byte > out || size <= 0) return 0;
    return std::min({static_cast<size_t>(size), in - from_byte, out - to_byte});
  }
};

void CopyUnlessSame(const std::byte* from, size_t size, std::byte* to) {
  if (from != to) std::copy_n(from, size, to);
}

}  // namespace

bool RemoteCollective::IsNeeded(const Group& group, const Placement& placement) {
  return std::ranges::any_of(group, [&](int32_t rank) {
    return placement.ranks[rank].process != placement.peers->index();
  });
}

RemoteCollective::RemoteCollective(const CustomCall& call, Collective::Kind kind,
                                   const Group& group, std::span<const int32_t> sources,
                                   const Placement& placement, const volatile int32_t* stop)
    : call_(call),
      kind_(kind),
      group_(group),
      sources_(sources),
      peers_(*placement.peers),
      stop_(stop),
      in_(call.operands[0].type.bytes()),
      out_(call.results[0].type.bytes()) {
  std::map<int, size_t> party_in;
  for (size_t member = 0; member < group.size(); ++member) {
    const auto [process, ordinal] = placement.ranks[group[member]];
    const auto [place, is_new] = party_in.try_emplace(process, parties_.size());
    if (is_new) parties_.push_back({{process, ordinal}, {}});
    parties_[place->second].members.push_back(member);
    party_of_.push_back(place->second);
  }
  home_ = party_in.at(peers_.index());
  // A channel for each pair of leading devices, since those two do their collectives in one order.
  const auto [here, leader] = parties_[home_].route;
  const auto most = static_cast<int>(std::sqrt(peers_.channels()));
  for (auto& [route, members] : parties_) {
    if (route.channel >= most) {
      Fail(Code::kUnimplemented, "MPI has channels for only ", most, " devices in a process.");
    }
    route.channel =
        route.process < here ? (route.channel * most) + leader : (leader * most) + route.channel;
  }
}

void RemoteCollective::Run(const Seat& seat, const Share& share) {
  const std::vector<size_t>& members = parties_[home_].members;
  Group here;
  for (const size_t member : members) here.push_back(group_[member]);
  const auto work = [&](std::span<const Share> shares, size_t position) {
    if (position != 0) return;
    try {
      shares_.resize(group_.size());
      for (size_t i = 0; i < members.size(); ++i) shares_[members[i]] = shares[i];
      Lead();
    } catch (const Error& error) {
      peers_.Abandon(error);
    } catch (const std::bad_alloc&) {
      peers_.Abandon({Code::kResourceExhausted, "The host has no memory for a collective."});
    }
  };
  const auto position = static_cast<size_t>(std::ranges::find(here, seat.rank) - here.begin());
  seat.team->Meet(here, position, share, /*is_brief=*/false, work, stop_);
  peers_.ThrowIfFailed();
}

void RemoteCollective::Lead() {
  switch (kind_) {
    case Collective::Kind::kAllGather:
      return AllGather();
    case Collective::Kind::kAllToAll:
      return AllToAll();
    case Collective::Kind::kAllReduce:
      return AllReduce();
    case Collective::Kind::kReduceScatter:
      return ReduceScatter();
    case Collective::Kind::kPermute:
      return Permute();
    case Collective::Kind::kRaggedAllToAll:
      return RaggedAllToAll();
    case Collective::Kind::kRank:
      return;
  }
}

void RemoteCollective::AllGather() {
  const size_t leader = parties_[home_].members[0];
  Exchange exchange(Signature());
  for (size_t member = 0; member < group_.size(); ++member) {
    if (!IsHere(member)) {
      exchange.Receive(RouteTo(member), ResultOf(leader, member * in_), in_);
      continue;
    }
    CopyUnlessSame(OperandOf(member), in_, ResultOf(leader, member * in_));
    for (size_t party = 0; party < parties_.size(); ++party) {
      if (party != home_) exchange.Send(parties_[party].route, OperandOf(member), in_);
    }
  }
  peers_.Complete(exchange, stop_);
  CopyFirstResultToOthersHere();
}

void RemoteCollective::AllToAll() {
  const size_t part = in_ / group_.size();
  Exchange exchange(Signature());
  for (size_t i = 0; i < group_.size(); ++i) {
    for (size_t j = 0; j < group_.size(); ++j) {
      Move(exchange, i, OperandOf(i, j * part), j, ResultOf(j, i * part), part);
    }
  }
  peers_.Complete(exchange, stop_);
}

// Each element is summed within each process, and then across them in one order, so all members get
// the same bits.
void RemoteCollective::AllReduce() {
  std::byte* const own = SumOfOperandsHere();
  std::byte* const result = ResultOf(parties_[home_].members[0]);
  const bool is_split = in_ * (parties_.size() - 1) > kOneExchangeBytes;
  const size_t stretch = AlignUp((in_ / parties_.size()) + 1);
  const auto start = [&](size_t party) { return is_split ? std::min(party * stretch, in_) : 0; };
  const auto size = [&](size_t party) { return is_split ? start(party + 1) - start(party) : in_; };

  Exchange terms_exchange(Signature());
  std::vector<std::byte*> terms(parties_.size(), own + start(home_));
  for (size_t party = 0; party < parties_.size(); ++party) {
    if (party == home_) continue;
    terms[party] = Scratch(size(home_));
    terms_exchange.Send(parties_[party].route, own + start(party), size(party));
    terms_exchange.Receive(parties_[party].route, terms[party], size(home_));
  }
  peers_.Complete(terms_exchange, stop_);
  Sum(terms, size(home_), result + start(home_));

  if (is_split) {
    Exchange totals(Signature());
    for (size_t party = 0; party < parties_.size(); ++party) {
      if (party == home_) continue;
      totals.Send(parties_[party].route, result + start(home_), size(home_));
      totals.Receive(parties_[party].route, result + start(party), size(party));
    }
    peers_.Complete(totals, stop_);
  }
  CopyFirstResultToOthersHere();
}

void RemoteCollective::ReduceScatter() {
  std::byte* const own = SumOfOperandsHere();
  Exchange exchange(Signature());
  std::vector<std::vector<std::byte*>> terms(group_.size());
  for (size_t member = 0; member < group_.size(); ++member) {
    if (!IsHere(member)) {
      exchange.Send(RouteTo(member), own + (member * out_), out_);
      continue;
    }
    for (size_t party = 0; party < parties_.size(); ++party) {
      terms[member].push_back(party == home_ ? own + (member * out_) : Scratch(out_));
      if (party != home_) exchange.Receive(parties_[party].route, terms[member].back(), out_);
    }
  }
  peers_.Complete(exchange, stop_);
  for (const size_t member : parties_[home_].members) Sum(terms[member], out_, ResultOf(member));
}

void RemoteCollective::Permute() {
  Exchange exchange(Signature());
  for (size_t member = 0; member < group_.size(); ++member) {
    if (const int32_t source = sources_[group_[member]]; source >= 0) {
      Move(exchange, source, OperandOf(source), member, ResultOf(member), out_);
    } else if (IsHere(member)) {
      std::fill_n(ResultOf(member), out_, std::byte{0});
    }
  }
  peers_.Complete(exchange, stop_);
}

// Each receiver first learns its rows of each sender's table. The slices then travel packed.
void RemoteCollective::RaggedAllToAll() {
  struct Parcel {
    size_t sender;
    size_t receiver;
    std::span<Row> rows;
    std::byte* packed = nullptr;
  };
  const size_t table = call_.operands[2].type.bytes() / group_.size();
  std::vector<Parcel> parcels;
  Exchange tables(Signature());
  for (size_t i = 0; i < group_.size(); ++i) {
    for (size_t j = 0; j < group_.size(); ++j) {
      if (!IsHere(i) && !IsHere(j)) continue;
      std::byte* const rows = IsHere(i) ? OperandOf(i, j * table, 2) : Scratch(table);
      Move(tables, i, rows, j, rows, table);
      parcels.push_back({i, j, {reinterpret_cast<Row*>(rows), table / sizeof(Row)}});
    }
  }
  peers_.Complete(tables, stop_);

  Exchange slices(Signature());
  for (auto& [sender, receiver, rows, packed] : parcels) {
    size_t size = 0;
    for (const Row& row : rows) size += row.SizeWithin(in_, out_);
    std::byte* end = packed = Scratch(size);
    for (const Row& row : IsHere(sender) ? rows : std::span<Row>()) {
      if (const size_t bytes = row.SizeWithin(in_, out_)) {
        end = std::copy_n(OperandOf(sender, row.from_byte), bytes, end);
      }
    }
    Move(slices, sender, packed, receiver, packed, size);
  }
  peers_.Complete(slices, stop_);

  for (const size_t member : parties_[home_].members) {
    CopyUnlessSame(OperandOf(member, 0, 1), out_, ResultOf(member));
  }
  for (auto [sender, receiver, rows, packed] : parcels) {
    for (const Row& row : IsHere(receiver) ? rows : std::span<Row>()) {
      if (const size_t bytes = row.SizeWithin(in_, out_)) {
        std::copy_n(packed, bytes, ResultOf(receiver, row.to_byte));
        packed += bytes;
      }
    }
  }
}

// FNV-1a by words, which is the same in every build.
uint64_t RemoteCollective::Signature() const {
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&](auto word) { hash = (hash ^ static_cast<uint64_t>(word)) * 0x100000001b3; };
  mix(kind_);
  for (size_t i = 0; i <= call_.operands.size(); ++i) {
    const ArrayType& type = BufferType(call_, i);
    std::ranges::for_each(type.element().name, mix);
    std::ranges::for_each(type.dims(), mix);
  }
  std::ranges::for_each(group_, mix);
  std::ranges::for_each(sources_, mix);
  return hash;
}

void RemoteCollective::Move(Exchange& exchange, size_t sender, std::byte* from, size_t receiver,
                            std::byte* to, size_t size) const {
  if (IsHere(sender) && IsHere(receiver)) {
    CopyUnlessSame(from, size, to);
  } else if (IsHere(sender)) {
    exchange.Send(RouteTo(receiver), from, size);
  } else if (IsHere(receiver)) {
    exchange.Receive(RouteTo(sender), to, size);
  }
}

std::byte* RemoteCollective::OperandOf(size_t member, size_t start, size_t operand) const {
  return IsHere(member) ? shares_[member].buffers[operand] + start : nullptr;
}

std::byte* RemoteCollective::ResultOf(size_t member, size_t start) const {
  return OperandOf(member, start, call_.operands.size());
}

void RemoteCollective::Sum(std::span<std::byte* const> terms, size_t size, std::byte* total) const {
  std::vector<Share> shares;
  for (std::byte* const term : terms) shares.push_back({nullptr, {term, total}});
  SumShares(call_.operands[0].type.element(), shares, 0, size, std::span(shares).first(1), 0);
}

std::byte* RemoteCollective::SumOfOperandsHere() {
  const std::vector<size_t>& members = parties_[home_].members;
  if (members.size() == 1) return OperandOf(members[0]);
  std::vector<std::byte*> terms;
  terms.reserve(members.size());
  for (const size_t member : members) terms.push_back(OperandOf(member));
  std::byte* const total = in_ == out_ ? ResultOf(members[0]) : Scratch(in_);
  Sum(terms, in_, total);
  return total;
}

void RemoteCollective::CopyFirstResultToOthersHere() const {
  const std::vector<size_t>& members = parties_[home_].members;
  for (const size_t member : members) CopyUnlessSame(ResultOf(members[0]), out_, ResultOf(member));
}

std::byte* RemoteCollective::Scratch(size_t size) {
  // NOLINTNEXTLINE(*-avoid-c-arrays)
  return scratch_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(size)).get();
}

}  // namespace tenon
