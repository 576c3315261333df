#ifndef TENON_RUNTIME_REMOTE_COLLECTIVE_H_
#define TENON_RUNTIME_REMOTE_COLLECTIVE_H_

#include <memory>
#include <span>
#include <vector>

#include "runtime/collective.h"
#include "runtime/peers.h"

namespace tenon {

// One collective of a group that has devices in other processes. The group's devices in this
// process meet, and the first of them does the work of all.
class RemoteCollective {
 public:
  // `sources` is a permutation's, by rank.
  RemoteCollective(const CustomCall& call, Collective::Kind kind, const Group& group,
                   std::span<const int32_t> sources, const Placement& placement,
                   const volatile int32_t* stop);

  static bool IsNeeded(const Group& group, const Placement& placement);
  void Run(const Seat& seat, const Share& share);

 private:
  // The group's devices in one process.
  struct Party {
    Exchange::Route route;
    std::vector<size_t> members;
  };

  void Lead();
  void AllGather();
  void AllToAll();
  void AllReduce();
  void ReduceScatter();
  void Permute();
  void RaggedAllToAll();

  uint64_t Signature() const;
  bool IsHere(size_t member) const { return party_of_[member] == home_; }
  Exchange::Route RouteTo(size_t member) const { return parties_[party_of_[member]].route; }
  // Sends or receives, unless both members are here or neither is. The pointer of one that is
  // elsewhere is not used.
  void Move(Exchange& exchange, size_t sender, std::byte* from, size_t receiver, std::byte* to,
            size_t size) const;
  std::byte* OperandOf(size_t member, size_t start = 0, size_t operand = 0) const;
  std::byte* ResultOf(size_t member, size_t start = 0) const;
  void Sum(std::span<std::byte* const> terms, size_t size, std::byte* total) const;
  std::byte* SumOfOperandsHere();
  void CopyFirstResultToOthersHere() const;
  std::byte* Scratch(size_t size);

  const CustomCall& call_;
  Collective::Kind kind_;
  const Group& group_;
  std::span<const int32_t> sources_;
  Peers& peers_;
  const volatile int32_t* stop_;
  size_t in_;   // bytes of the first operand
  size_t out_;  // bytes of the result
  std::vector<Party> parties_;
  std::vector<size_t> party_of_;                       // by member
  size_t home_ = 0;                                    // this process's party
  std::vector<Share> shares_;                          // by member; empty for those elsewhere
  std::vector<std::unique_ptr<std::byte[]>> scratch_;  // NOLINT(*-avoid-c-arrays): not zeroed
};

}  // namespace tenon

#endif  // TENON_RUNTIME_REMOTE_COLLECTIVE_H_
