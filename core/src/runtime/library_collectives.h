// Collectives that a driver's library queues on the stream, so that the data stays on the devices.
#ifndef TENON_RUNTIME_LIBRARY_COLLECTIVES_H_
#define TENON_RUNTIME_LIBRARY_COLLECTIVES_H_

#include <memory>
#include <span>

#include "runtime/collective.h"
#include "runtime/communicator.h"
#include "runtime/device.h"

namespace tenon {

// Those of one device in one run.
//
// Before each, the members' hosts swap a few bytes, without waiting for their devices. So nothing
// is queued unless every member has come, has the library, and wants the same collective. A group
// that fails to join goes through the host, for the rest of the era.
class LibraryCollectives {
 public:
  LibraryCollectives(const Seat& seat, const Device& device, const Device::Lease& lease,
                     const volatile int32_t* stop)
      : seat_(seat), device_(*device.hardware()), lease_(lease), stop_(stop) {}

  // Returns false, on all members alike, if the collective must go through the host.
  bool Queue(const Collective& collective, std::span<void* const> addresses);
  // Completes with the latest that was queued, and fails if any of them did. It may be null.
  const EventPtr& verdict() const { return verdict_; }

 private:
  // Null, on all members alike, if any of them cannot join.
  std::shared_ptr<Communicator> Join(const Collective& collective,
                                     const std::vector<Identity>& members);
  bool Submit(const Collective& collective, const TenonCollective& request,
              const std::vector<Identity>& members);

  const Seat& seat_;
  DriverDevice& device_;
  const Device::Lease& lease_;
  const volatile int32_t* stop_;
  std::shared_ptr<Era> era_;
  EventPtr verdict_;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_LIBRARY_COLLECTIVES_H_
