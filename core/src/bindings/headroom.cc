#include "bindings/headroom.h"

#include <Python.h>
#include <pthread.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstring>
#include <exception>

#include "base/error.h"

namespace tenon {
namespace {

constexpr size_t kMinStackBytes = size_t{4} << 20U;
constexpr size_t kLargeStackBytes = size_t{16} << 20U;

// From Python 3.12 only the limit, which all threads share, makes room for Python's own frames.
constexpr bool kRaisesLimit = PY_VERSION_HEX >= 0x030C0000;

// The GIL guards these.
int holders = 0;
thread_local int own_holders = 0;
int users_limit = 0;
int raised_limit = 0;

void RaiseLimit() {
  if (Py_GetRecursionLimit() == raised_limit) return;
  users_limit = Py_GetRecursionLimit();
  raised_limit = users_limit + std::min(RecursionHeadroom::kFrames, INT_MAX - users_limit);
  Py_SetRecursionLimit(raised_limit);
}

// A limit that the user has set in the meantime stays.
void RestoreLimit() {
  if (Py_GetRecursionLimit() == raised_limit) Py_SetRecursionLimit(users_limit);
  raised_limit = 0;
}

// Zero if it is not known.
uintptr_t LowestStackAddress() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
  void* lowest = nullptr;
  size_t size = 0;
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<uintptr_t>(lowest);
}

}  // namespace

RecursionHeadroom::RecursionHeadroom() {
  ++holders;
  ++own_holders;
  if (kRaisesLimit) RaiseLimit();
  // This thread's own count: of all frames in Python 3.11, and of calls through C in 3.12 and 3.13.
  for (int i = 0; i < kFrames; ++i) Py_LeaveRecursiveCall();
}

RecursionHeadroom::~RecursionHeadroom() {
  for (int i = 0; i < kFrames; ++i) {
    if (Py_EnterRecursiveCall("") != 0) PyErr_Clear();  // the limit has been lowered since
  }
  --own_holders;
  if (--holders == 0) RestoreLimit();
}

void RecursionHeadroom::ForgetOtherThreads() {
  holders = own_holders;
  if (holders == 0) RestoreLimit();
}

bool HasStackHeadroom() {
  // Asked once, since for the main thread glibc reads /proc.
  thread_local const uintptr_t lowest = LowestStackAddress();
  return reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - lowest >= kMinStackBytes;
}

void RunOnLargeStack(const std::function<void()>& body) {
  struct Task {
    const std::function<void()>& body;
    std::exception_ptr error;
  } task{body, nullptr};
  const auto run = [](void* argument) -> void* {
    auto& given = *static_cast<Task*>(argument);
    try {
      given.body();
    } catch (const std::exception&) {
      given.error = std::current_exception();
    }
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kLargeStackBytes);
  pthread_t thread{};
  const int failure = pthread_create(&thread, &attributes, run, &task);
  pthread_attr_destroy(&attributes);
  if (failure != 0) {
    Fail(Code::kResourceExhausted, "This thread's stack is too small for the compiler, ",
         "and another thread cannot start: ", std::strerror(failure));
  }
  pthread_join(thread, nullptr);
  if (task.error) std::rethrow_exception(task.error);
}

}  // namespace tenon
