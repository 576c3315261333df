#include "runtime/mpi.h"

#include <dlfcn.h>

#include <array>

#include "base/error.h"

namespace tenon {
namespace {

// Fixed by the ABI.
constexpr int kMpiWorld = 0x44000000;
constexpr int kMpiSelf = 0x44000001;
constexpr int kMpiByte = 0x4c00010d;
constexpr int kMpiErrorsReturn = 0x54000001;
constexpr int kMpiLargestTag = 0x64400001;
constexpr int kMpiNoRequest = 0x2c000000;
constexpr int kMpiTryAgain = 104;
constexpr size_t kMpiStatusWords = 5;
constexpr size_t kMpiErrorLength = 1024;

template <typename Function>
void FindInMpi(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) Fail(Code::kFailedPrecondition, "The MPI library lacks ", name, ".");
}

}  // namespace

Mpi::Mpi(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) Fail(Code::kFailedPrecondition, path, " has not been started.");
  int (*set_handler)(int, int) = nullptr;
  int (*get_attribute)(int, int, int**, int*) = nullptr;
  FindInMpi(library, "MPI_Isend", send_);
  FindInMpi(library, "MPI_Irecv", receive_);
  FindInMpi(library, "MPI_Test", test_);
  FindInMpi(library, "MPI_Error_class", error_class_);
  FindInMpi(library, "MPI_Error_string", error_string_);
  FindInMpi(library, "MPI_Comm_set_errhandler", set_handler);
  FindInMpi(library, "MPI_Comm_get_attr", get_attribute);
  // By default, any error ends the process.
  for (const int communicator : {kMpiWorld, kMpiSelf}) set_handler(communicator, kMpiErrorsReturn);
  int* tag = nullptr;
  int found = 0;
  get_attribute(kMpiWorld, kMpiLargestTag, &tag, &found);
  if (found != 0) largest_tag_ = *tag;
}

void Mpi::Send(Message& message, int tag) { Advance(send_, message, tag); }
void Mpi::Receive(Message& message, int tag) { Advance(receive_, message, tag); }

void Mpi::Advance(Start start, Message& message, int tag) {
  if (message.stage == Stage::kUnsent) {
    const int code = start(message.bytes.data(), static_cast<int>(message.bytes.size()), kMpiByte,
                           message.process, tag, kMpiWorld, &message.request);
    int kind = 0;
    if (code != 0) error_class_(code, &kind);
    if (kind == kMpiTryAgain) return;
    message.stage = code == 0 ? Stage::kUnderWay : Stage::kFailed;
    if (code != 0) last_error_ = code;
  }
  if (message.stage != Stage::kUnderWay) return;
  int done = 0;
  std::array<int, kMpiStatusWords> status{};
  const int code = test_(&message.request, &done, status.data());
  if (code != 0) last_error_ = code;
  // An error that leaves the request open is another message's.
  if (message.request == kMpiNoRequest) message.stage = code == 0 ? Stage::kDone : Stage::kFailed;
}

std::string Mpi::LastError() const {
  std::array<char, kMpiErrorLength> text{};
  int size = 0;
  error_string_(last_error_, text.data(), &size);
  return text.data();
}

}  // namespace tenon
