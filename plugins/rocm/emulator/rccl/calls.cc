// A stand-in for librccl. It is built into the stand-in libamdhip64, whose memory and streams it
// uses, and is found through a link with RCCL's name. Its numbers and layouts are RCCL's.
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <thread>
#include <utility>

#include "exchange.h"
#include "group_job.h"

namespace standin::rccl {

enum Status : int { kDone = 0, kSystemError = 2, kInvalidUsage = 5, kRemoteError, kInProgress };

struct UniqueId {
  char folder[128];
};

struct Config {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
};

struct Comm {
  Mailbox mailbox;
  int size;
  int rank;
  int device = CurrentDevice();
  std::optional<Exchange> pending;
  std::chrono::steady_clock::time_point since;
  uint64_t exchanges = 0;
  GroupJobLink job;
  // These are read without the lock, which a hung stream holds.
  std::atomic<Status> state = kDone;
  std::atomic<bool> hangs = false;
  std::atomic<bool> aborted = false;
};

namespace {

constexpr std::chrono::seconds kLongestWait{60};

Handles<Comm> comms("communicator");
thread_local int group_depth = 0;
thread_local Comm* grouped_comm = nullptr;
thread_local Exchange grouped;

Status Try(const std::function<void()>& body) {
  return Call(body) == kSuccess ? kDone : kInvalidUsage;
}

bool IsChosenToFail(const Comm& comm, const char* setting) {
  return comm.rank == 1 && comm.exchanges == Setting(setting, ~uint64_t{0});
}

// As in ROCm 7.2, which says why only in its own log.
bool RefusesToStart() {
  return Setting("STANDIN_RCCL_OLD_FIRMWARE", 0) != 0 && Setting("HSA_NO_SCRATCH_RECLAIM", 0) != 1;
}

void Log(const std::string& line) {
  if (const char* path = std::getenv("STANDIN_RCCL_LOG")) {
    std::ofstream(path, std::ios::app) << line + '\n';
  }
}

Status Start(Comm* comm, Exchange exchange) {
  if (comm->hangs) {
    Status idle = kDone;
    comm->state.compare_exchange_strong(idle, kInProgress);
    return comm->state;
  }
  Status refusal = kDone;
  const Status status = Try([&] {
    refusal = comms[comm]->state == kInProgress ? kDone : comm->state.load();
    const bool fails = IsChosenToFail(*comm, "STANDIN_RCCL_FAIL_AT");
    if (fails && comm->exchanges > 0) refusal = kSystemError;
    if (refusal != kDone) return;
    if (comm->pending) Misuse("a communicator is used while its last call is in progress");
    comm->job.Complete();
    comm->job.Start();
    if (comm->device != CurrentDevice() ||
        (exchange.stream != nullptr && comm->device != DeviceOf(exchange.stream))) {
      Misuse("a communicator is used on another device");
    }
    // A join fails later, in the background, and the others hear nothing of it.
    if (!fails) comm->mailbox.Send(exchange);
    Log(exchange.signature);
    comm->pending = std::move(exchange);
    comm->since = std::chrono::steady_clock::now();
    comm->state = kInProgress;
  });
  if (status != kDone) return status;
  return refusal != kDone ? refusal : kInProgress;
}

// Like a kernel whose peer has gone, this holds its stream until the communicator is aborted.
void Hang(Comm* comm) {
  comm->hangs = true;
  Enqueue(comm->pending->stream, [comm = comms[comm]] {
    if (Setting("STANDIN_RCCL_SILENT", 0) == 0) comm->state = kRemoteError;
    while (!comm->aborted) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
}

void Progress(Comm* comm) {
  if (!comms[comm]->pending) return;
  if (IsChosenToFail(*comm, "STANDIN_RCCL_FAIL_AT")) {
    comm->state = kSystemError;
    return;
  }
  if (IsChosenToFail(*comm, "STANDIN_RCCL_HANG_AT")) {
    Hang(comm);
  } else if (!comm->mailbox.Receive(*comm->pending)) {
    if (std::chrono::steady_clock::now() - comm->since < kLongestWait) return;
    Misuse("a member never came to " + comm->pending->signature + ". Is their order the same?");
  }
  ++comm->exchanges;
  comm->pending.reset();
  comm->state = kDone;
}

// Each member sends to every member. A step is 1 where each has its own part of the array, or 0.
Status WithAll(const char* name, const char* from, int from_step, const char* to, int to_step,
               size_t count, int type, std::optional<int> operation, Comm* comm, Stream* stream) {
  Exchange exchange{name + (" of type " + std::to_string(type)), stream};
  const Status status = Try([&] {
    if (group_depth > 0) Misuse("the stand-in groups only sends and receives");
    if (operation.value_or(0) != 0) Misuse("the stand-in has only sums");
    if (operation) exchange.summed_type = type;
    const size_t bytes = count * SizeOf(type);
    for (int peer = 0; peer < comms[comm]->size; ++peer) {
      exchange.sends.push_back({peer, from + bytes * peer * from_step, bytes});
      exchange.receives.push_back({peer, to + bytes * peer * to_step, bytes});
    }
    DeviceOf(stream);
  });
  return status != kDone ? status : Start(comm, std::move(exchange));
}

Status AddToGroup(std::vector<Transfer>& transfers, const char* address, size_t count, int type,
                  int peer, Comm* comm, Stream* stream) {
  return Try([&] {
    if (group_depth == 0) Misuse("a send or a receive outside a group may wait for ever");
    if (peer < 0 || peer >= comms[comm]->size) Misuse("no such member");
    if (grouped_comm != nullptr && (grouped_comm != comm || grouped.stream != stream)) {
      Misuse("the stand-in's groups have one communicator and one stream");
    }
    DeviceOf(stream);
    transfers.push_back({peer, address, count * SizeOf(type)});
    grouped_comm = comm;
    grouped.stream = stream;
  });
}

}  // namespace

STANDIN_EXPORT Status ncclGetUniqueId(UniqueId* id) {
  if (RefusesToStart()) return kSystemError;
  const char* reports = std::getenv("STANDIN_REPORTS");
  std::snprintf(id->folder, sizeof id->folder, "%s/rccl-XXXXXX", reports ? reports : "/tmp");
  return mkdtemp(id->folder) != nullptr ? kDone : kSystemError;
}

STANDIN_EXPORT Status ncclCommInitRankConfig(Comm** comm, int size, UniqueId id, int rank,
                                             const Config* config) {
  if (RefusesToStart()) return kSystemError;
  Exchange greeting{"join of " + std::to_string(size)};
  const Status status = Try([&] {
    if (config->size < sizeof(Config) || config->magic != 0xcafebeef || config->version < 21400) {
      Misuse("a communicator's configuration is malformed");
    }
    if (config->blocking != 0) Misuse("the stand-in has no blocking communicators");
    if (rank < 0 || rank >= size) Misuse("no such member");
    const std::string folder(id.folder, strnlen(id.folder, sizeof id.folder));
    if (!std::filesystem::is_directory(folder)) Misuse("a group's id is not from ncclGetUniqueId");
    *comm = comms.Add(std::shared_ptr<Comm>(new Comm{{folder, rank}, size, rank}));
    for (int peer = 0; peer < size; ++peer) greeting.sends.push_back({peer, nullptr, 0});
    greeting.receives = greeting.sends;
  });
  return status != kDone ? status : Start(*comm, std::move(greeting));
}

STANDIN_EXPORT Status ncclCommGetAsyncError(Comm* comm, Status* state) {
  if (comm->state == kInProgress && !comm->hangs && Try([&] { Progress(comm); }) != kDone) {
    comm->state = kInvalidUsage;
  }
  *state = comm->state;
  return kDone;
}

STANDIN_EXPORT Status ncclCommCount(Comm* comm, int* count) {
  if (comm->state != kDone) return comm->state == kInProgress ? kInvalidUsage : comm->state.load();
  comm->job.Complete();
  *count = comm->size;
  return kDone;
}

STANDIN_EXPORT Status ncclCommAbort(Comm* comm) {
  comm->aborted = true;
  comm->job.Complete();
  return Try([&] {
    comms.Remove(comm);
    Log("abort");
  });
}

STANDIN_EXPORT Status ncclCommDestroy(Comm* comm) {
  return Try([&] {
    const std::shared_ptr<Comm> last = comms[comm];
    comms.Remove(comm);
    last->job.Complete();
    if (last->state != kDone) Misuse("a communicator that is busy or has failed must be aborted");
    if (last->mailbox.HasUnread()) Misuse("something was sent that no one received");
  });
}

STANDIN_EXPORT Status ncclAllReduce(const char* from, char* to, size_t count, int type,
                                    int operation, Comm* comm, Stream* stream) {
  return WithAll("all-reduce", from, 0, to, 0, count, type, operation, comm, stream);
}

STANDIN_EXPORT Status ncclReduceScatter(const char* from, char* to, size_t count, int type,
                                        int operation, Comm* comm, Stream* stream) {
  return WithAll("reduce-scatter", from, 1, to, 0, count, type, operation, comm, stream);
}

STANDIN_EXPORT Status ncclAllGather(const char* from, char* to, size_t count, int type, Comm* comm,
                                    Stream* stream) {
  return WithAll("all-gather", from, 0, to, 1, count, type, std::nullopt, comm, stream);
}

STANDIN_EXPORT Status ncclSend(const char* from, size_t count, int type, int peer, Comm* comm,
                               Stream* stream) {
  return AddToGroup(grouped.sends, from, count, type, peer, comm, stream);
}

STANDIN_EXPORT Status ncclRecv(char* to, size_t count, int type, int peer, Comm* comm,
                               Stream* stream) {
  return AddToGroup(grouped.receives, to, count, type, peer, comm, stream);
}

STANDIN_EXPORT Status ncclGroupStart() {
  ++group_depth;
  return kDone;
}

STANDIN_EXPORT Status ncclGroupEnd() {
  if (group_depth == 0) return Try([] { Misuse("a group ends that was not started"); });
  if (--group_depth > 0) return kDone;
  if (grouped_comm == nullptr) return Try(GroupJobLink::RequireNoneOnThisThread);
  grouped.signature = "send and receive";
  return Start(std::exchange(grouped_comm, nullptr), std::exchange(grouped, {}));
}

STANDIN_EXPORT const char* ncclGetErrorString(Status status) {
  if (status == kSystemError) return "system error";
  return status == kRemoteError ? "remote error" : "invalid usage";
}

STANDIN_EXPORT const char* ncclGetLastError(Comm* /*comm*/) { return ""; }

}  // namespace standin::rccl
