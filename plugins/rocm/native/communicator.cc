#include "communicator.h"

#include <array>

#include "tenon/guard.h"

namespace tenon::rocm {
namespace {

// By TenonElement.
constexpr std::array kRcclTypes = {rccl::kUint8, rccl::kUint32, rccl::kUint64, rccl::kFloat32,
                                   rccl::kFloat64};

}  // namespace

Communicator::Communicator(const TenonGroupId& id, int members, int member)
    : members_(members), member_(member) {
  int ordinal = 0;
  hip::Api().GetDevice(&ordinal);
  thread_.Run([&] {
    hip::Api().SetDevice(ordinal);
    rccl::Config config;
    try {
      rccl::Api().CommInitRankConfig(&handle_, members, id, member, &config);
    } catch (const driver::Error&) {
      if (handle_ != nullptr) rccl::Api().CommAbort.unchecked(handle_);
      throw;
    }
  });
}

bool Communicator::IsBusy() const {
  rccl::Result state = rccl::Result::kSuccess;
  rccl::Api().CommGetAsyncError(handle_, &state);
  rccl::Check(state, "ncclCommGetAsyncError");
  if (state == rccl::Result::kInProgress) return true;
  // Before 2.26 that query leaves a finished job linked, and this one completes it. Otherwise a
  // group in which this member neither sends nor receives would launch the job again.
  int members = 0;
  rccl::Api().CommCount(handle_, &members);
  return false;
}

void Communicator::Submit(const TenonCollective& collective, hip::Stream stream) {
  thread_.Run([&] { Enqueue(collective, stream); });
}

void Communicator::Abort() {
  thread_.Run([this] { rccl::Api().CommAbort(handle_); });
}

void Communicator::Destroy() {
  thread_.Run([this] { rccl::Api().CommDestroy(handle_); });
}

void Communicator::Enqueue(const TenonCollective& collective, hip::Stream stream) {
  const rccl::Functions& api = rccl::Api();
  const void* from = collective.from;
  const int type = kRcclTypes.at(collective.element);
  switch (collective.kind) {
    case TENON_ALL_REDUCE:
      return api.AllReduce(from, collective.to, collective.count, type, rccl::kSum, handle_,
                           stream);
    case TENON_REDUCE_SCATTER:
      return api.ReduceScatter(from, collective.to, collective.count, type, rccl::kSum, handle_,
                               stream);
    case TENON_ALL_GATHER:
      return api.AllGather(from, collective.to, collective.count, type, handle_, stream);
    case TENON_ALL_TO_ALL:
    case TENON_PERMUTE:
      // In a group they go on together. Otherwise two members could each wait to send.
      api.GroupStart();
      try {
        SendAndReceive(collective, stream);
      } catch (const driver::Error&) {
        api.GroupEnd.unchecked();
        throw;
      }
      return api.GroupEnd();
  }
  driver::Reject("The driver does not know that kind of collective.");
}

void Communicator::SendAndReceive(const TenonCollective& collective, hip::Stream stream) {
  const bool with_all = collective.kind == TENON_ALL_TO_ALL;
  for (int peer = 0; peer < members_; ++peer) {
    const size_t start = with_all ? peer * collective.count : 0;
    if (with_all || collective.sources[peer] == member_) {
      rccl::Api().Send(static_cast<const char*>(collective.from) + start, collective.count,
                       rccl::kUint8, peer, handle_, stream);
    }
    if (with_all || collective.sources[member_] == peer) {
      rccl::Api().Recv(static_cast<char*>(collective.to) + start, collective.count, rccl::kUint8,
                       peer, handle_, stream);
    }
  }
}

}  // namespace tenon::rocm
