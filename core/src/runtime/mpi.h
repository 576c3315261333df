// The few calls that Tenon makes to a library with MPICH's ABI, which the host has started.
#ifndef TENON_RUNTIME_MPI_H_
#define TENON_RUNTIME_MPI_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace tenon {

// One thread at a time. Nothing blocks, and memory is touched only during a call.
class Mpi {
 public:
  static constexpr int kAnyProcess = -2;

  enum class Stage : uint8_t { kUnsent, kUnderWay, kDone, kFailed };

  struct Message {
    int process = 0;
    std::span<std::byte> bytes;  // less than 2 GiB
    Stage stage = Stage::kUnsent;
    int request = 0;
  };

  explicit Mpi(const std::string& path);

  // Each moves a message on, if it can. One stays unsent while the library has no connection or no
  // room for it.
  void Send(Message& message, int tag);
  void Receive(Message& message, int tag);

  int largest_tag() const { return largest_tag_; }
  std::string LastError() const;

 private:
  using Start = int (*)(void* data, int count, int type, int process, int tag, int communicator,
                        int* request);

  void Advance(Start start, Message& message, int tag);

  Start send_ = nullptr;
  Start receive_ = nullptr;
  int (*test_)(int* request, int* done, void* status) = nullptr;
  int (*error_class_)(int code, int* kind) = nullptr;
  int (*error_string_)(int code, char* text, int* size) = nullptr;
  int largest_tag_ = 0;
  int last_error_ = 0;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_MPI_H_
