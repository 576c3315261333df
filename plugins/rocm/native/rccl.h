// The part of RCCL that the driver uses, from the library that the machine has.
#pragma once

#include <cstddef>

#include "hip.h"
#include "tenon/driver.h"
#include "tenon/loader.h"

namespace tenon::rocm::rccl {

using Comm = struct CommObject*;

enum class Result : int { kSuccess = 0, kInProgress = 7 };  // NOLINT(performance-enum-size)

constexpr int kUint8 = 1, kUint32 = 3, kUint64 = 5, kFloat32 = 7, kFloat64 = 8;
constexpr int kSum = 0;

// ncclConfig_t as far as version 2.14 had it. Later ones read `size`, and choose the rest.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  // So that no call waits for another member, which may never come.
  int blocking = 0;
  int unused = -2147483647 - 1;  // fills the padding with "not set"
};

// Each returns a Result. The library exports it with the prefix `nccl`.
#define TENON_RCCL_FUNCTIONS(X)                                             \
  X(GetUniqueId, TenonGroupId*)                                             \
  X(CommInitRankConfig, Comm*, int, TenonGroupId, int, Config*)             \
  X(CommGetAsyncError, Comm, Result*)                                       \
  X(CommCount, Comm, int*)                                                  \
  X(CommAbort, Comm)                                                        \
  X(CommDestroy, Comm)                                                      \
  X(GroupStart)                                                             \
  X(GroupEnd)                                                               \
  X(AllReduce, const void*, void*, size_t, int, int, Comm, hip::Stream)     \
  X(ReduceScatter, const void*, void*, size_t, int, int, Comm, hip::Stream) \
  X(AllGather, const void*, void*, size_t, int, Comm, hip::Stream)          \
  X(Send, const void*, size_t, int, int, Comm, hip::Stream)                 \
  X(Recv, void*, size_t, int, int, Comm, hip::Stream)

// Throws an Error unless `result` is success, or work in progress.
void Check(Result result, const char* function);

template <typename... Parameters>
using Function = driver::Function<Result, Parameters...>;

struct Functions {
#define TENON_DECLARE(name, ...) Function<__VA_ARGS__> name{"nccl" #name};
  TENON_RCCL_FUNCTIONS(TENON_DECLARE)
#undef TENON_DECLARE
  const char* (*GetErrorString)(Result) = nullptr;
  const char* (*GetLastError)(Comm) = nullptr;
};

// Opens and starts the library at the first call. If one is there but cannot be used, that call
// says why on standard error.
bool IsUsable();
// Throws unless it is usable.
const Functions& Api();

}  // namespace tenon::rocm::rccl
