// One GPU's membership of a group, and the driver's collectives in RCCL's terms.
#pragma once

#include "rccl.h"
#include "tenon/driver.h"

namespace tenon::rocm {

// Its GPU must be the current one in every call. The last is `Abort` or `Destroy`.
class Communicator {
 public:
  Communicator(int ordinal, const TenonGroupId& id, int members, int member);

  [[nodiscard]] int ordinal() const { return ordinal_; }
  void Submit(const TenonCollective& collective, hip::Stream stream);
  [[nodiscard]] bool IsBusy() const;
  void Abort() { rccl::Api().CommAbort(handle_); }
  void Destroy() { rccl::Api().CommDestroy(handle_); }

 private:
  void SendAndReceive(const TenonCollective& collective, hip::Stream stream);

  int ordinal_;
  int members_;
  int member_;
  rccl::Comm handle_ = nullptr;
};

}  // namespace tenon::rocm
