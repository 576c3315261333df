// Copies between a device and ordinary host memory. A GPU's driver may wait for the whole stream in
// such a copy, so on an asynchronous device they go in chunks, through staging memory.
#ifndef TENON_RUNTIME_HOST_COPIES_H_
#define TENON_RUNTIME_HOST_COPIES_H_

#include <cstddef>
#include <list>
#include <memory>
#include <span>

#include "runtime/driver_device.h"

namespace tenon {

// A staging block, and the copy that uses it.
class StagedChunk {
 public:
  // It has no block if the device has none to give.
  StagedChunk(std::shared_ptr<DriverDevice> device, size_t size);
  StagedChunk(const StagedChunk&) = delete;
  StagedChunk& operator=(const StagedChunk&) = delete;
  // Waits for the copy, but delivers nothing.
  ~StagedChunk();

  size_t capacity() const { return block_.size(); }
  TenonEvent* event() const { return event_.get(); }

  void Submit(Stream& stream, TenonCopyKind kind, std::byte* to, const std::byte* from,
              size_t size);
  bool IsComplete() const;
  // Waits, and delivers the data if they were bound for the host. The chunk can then be used again.
  void Finish();
  // Gives an upload's block to the pool, for reuse once the copy is done. The event stays.
  void ReturnBlockAfterCopy();

 private:
  std::shared_ptr<DriverDevice> device_;
  std::span<std::byte> block_;
  std::shared_ptr<TenonEvent> event_;
  std::span<std::byte> destination_;
};

using StagedChunks = std::list<StagedChunk>;  // the oldest first

// One thread's copies on one stream. They wait for the stream only if staging memory runs out, and
// never with its lock held.
class HostCopies {
 public:
  // So that one large array leaves staging memory for other threads.
  static constexpr size_t kMaxChunks = StagingPool::kMaxBlocksOfEachSize / 2;

  explicit HostCopies(Stream& stream) : stream_(stream) {}

  // `from` may change as soon as this returns.
  void ToDevice(void* to, const void* from, size_t size) {
    Copy(TENON_COPY_TO_DEVICE, to, from, size);
  }
  // `to` has its data after `Wait`, or once the chunks from `HandOver` are finished.
  void ToHost(void* to, const void* from, size_t size) { Copy(TENON_COPY_TO_HOST, to, from, size); }

  // Waits for the copies, and for all that the stream was given before them.
  void Wait();
  // Makes later work on `stream` follow the copies, and returns those that are still unfinished.
  // Only uploads may go to another stream. Their blocks do not wait for that stream's work.
  StagedChunks HandOver(Stream& stream);

 private:
  void Copy(TenonCopyKind kind, void* to, const void* from, size_t size);
  void CopyUnstaged(TenonCopyKind kind, void* to, const void* from, size_t size);
  StagedChunks NextChunk(size_t size);

  Stream& stream_;
  StagedChunks chunks_;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_HOST_COPIES_H_
