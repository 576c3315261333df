// A step at which devices exchange data. docs/executable-format.md says how one is stored.
#ifndef TENON_RUNTIME_COLLECTIVE_H_
#define TENON_RUNTIME_COLLECTIVE_H_

#include <span>
#include <vector>

#include "cache/program.h"
#include "runtime/device.h"
#include "runtime/team.h"

namespace tenon {

struct Placement;

// A device's place in a run. A program for one device has no team.
struct Seat {
  Team* team = nullptr;
  int32_t rank = 0;
  const Placement* placement = nullptr;  // if some devices are in other processes
};

constexpr const char* kDifferentCollectives =
    "The devices of a group reached different collectives. They must take the same way through the "
    "branches and loops that hold one.";

class Collective {
 public:
  enum class Kind : uint8_t {
    kRank,
    kAllGather,
    kAllToAll,
    kAllReduce,
    kReduceScatter,
    kPermute,
    kRaggedAllToAll,
  };

  // Throws if the step is malformed. `call` must outlive this.
  Collective(const CustomCall& call, size_t devices);

  // `addresses` has the operands and then the result. On a device with memory of its own, the data
  // goes through the host.
  void Run(const Seat& seat, const Device::Lease& lease, std::span<void* const> addresses,
           const volatile int32_t* stop) const;

  // Gives each member of the seat's group the `size` bytes of host memory that each has at `own`.
  void GatherOnHost(const Seat& seat, void* own, size_t size, void* all,
                    const volatile int32_t* stop) const;

  Kind kind() const { return kind_; }
  const ArrayType& TypeOf(size_t buffer) const;
  const Group& GroupOf(int32_t rank) const { return groups_[places_[rank].group]; }
  int32_t SourceOf(int32_t rank) const { return sources_[rank]; }
  // Whether two members of a group can do these together.
  bool Matches(const Collective& other) const;

 private:
  struct Place {
    size_t group;
    size_t member;
  };

  void ReadGroups(size_t devices);
  void CheckSizes() const;
  void RunOnHost(const Seat& seat, std::span<void* const> addresses,
                 const volatile int32_t* stop) const;
  void DoPart(std::span<const Share> shares, const Group& group, size_t member) const;

  const CustomCall& call_;
  Kind kind_;
  std::vector<Group> groups_;
  std::vector<Place> places_;     // by rank
  std::vector<int32_t> sources_;  // of a permutation: for each rank, a member of its group or -1
};

}  // namespace tenon

#endif  // TENON_RUNTIME_COLLECTIVE_H_
