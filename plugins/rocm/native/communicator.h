// One GPU's membership of a group, and the driver's collectives in RCCL's terms.
#pragma once

#include "rccl.h"
#include "rccl_thread.h"
#include "tenon/driver.h"

namespace tenon::rocm {

// Its GPU must be the current one to join. The last call is `Abort` or `Destroy`.
class Communicator {
 public:
  Communicator(const TenonGroupId& id, int members, int member);

  void Submit(const TenonCollective& collective, hip::Stream stream);
  [[nodiscard]] bool IsBusy() const;
  void Abort();
  void Destroy();

 private:
  void Enqueue(const TenonCollective& collective, hip::Stream stream);
  void SendAndReceive(const TenonCollective& collective, hip::Stream stream);

  int members_;
  int member_;
  rccl::Comm handle_ = nullptr;
  rccl::CallThread thread_;
};

}  // namespace tenon::rocm
