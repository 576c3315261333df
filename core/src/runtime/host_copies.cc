#include "runtime/host_copies.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace tenon {

StagedChunk::StagedChunk(std::shared_ptr<DriverDevice> device, size_t size)
    : device_(std::move(device)), block_(device_->staging().Take(size)) {}

StagedChunk::~StagedChunk() {
  if (event_ != nullptr) device_->driver().event_wait(event_.get());
  if (!block_.empty()) device_->staging().Return(block_);
}

void StagedChunk::Submit(Stream& stream, TenonCopyKind kind, std::byte* to, const std::byte* from,
                         size_t size) {
  if (kind == TENON_COPY_TO_DEVICE) {
    std::memcpy(block_.data(), from, size);
    stream.Copy(kind, to, block_.data(), size);
  } else {
    stream.Copy(kind, block_.data(), from, size);
    destination_ = {to, size};
  }
  try {
    event_ = stream.Record();
  } catch (const Error&) {
    stream.Drain();  // before the block goes back
    throw;
  }
}

bool StagedChunk::IsComplete() const {
  int32_t complete = 0;
  device_->Check(device_->driver().event_query(event_.get(), &complete));
  return complete != 0;
}

void StagedChunk::Finish() {
  const std::shared_ptr<TenonEvent> event = std::move(event_);
  const std::span<std::byte> destination = std::exchange(destination_, {});
  device_->Check(device_->driver().event_wait(event.get()));
  if (!destination.empty()) std::memcpy(destination.data(), block_.data(), destination.size());
}

void StagedChunk::ReturnBlockAfterCopy() {
  device_->staging().ReturnAfter(block_, event_);
  block_ = {};
}

void HostCopies::Wait() {
  if (chunks_.empty()) stream_.Synchronize();
  for (StagedChunk& chunk : std::exchange(chunks_, {})) chunk.Finish();
}

StagedChunks HostCopies::HandOver(Stream& stream) {
  if (&stream != &stream_ && !chunks_.empty()) {
    // First, since once `stream` has the event, nothing may throw and destroy it.
    for (StagedChunk& chunk : chunks_) chunk.ReturnBlockAfterCopy();
    stream.WaitFor(chunks_.back().event());
  }
  return std::exchange(chunks_, {});
}

void HostCopies::Copy(TenonCopyKind kind, void* to, const void* from, size_t size) {
  if (stream_.device()->is_synchronous()) return stream_.Copy(kind, to, from, size);
  auto* const target = static_cast<std::byte*>(to);
  const auto* const source = static_cast<const std::byte*>(from);
  for (size_t done = 0; done < size; done += StagingPool::kLargeBlockBytes) {
    const size_t part = std::min(size - done, StagingPool::kLargeBlockBytes);
    // Apart until it is submitted, so that every chunk in `chunks_` has an event.
    StagedChunks next = NextChunk(part);
    if (next.empty()) return CopyUnstaged(kind, target + done, source + done, size - done);
    next.front().Submit(stream_, kind, target + done, source + done, part);
    chunks_.splice(chunks_.end(), next);
  }
}

void HostCopies::CopyUnstaged(TenonCopyKind kind, void* to, const void* from, size_t size) {
  stream_.Synchronize();  // or the driver would wait for it, under the stream's lock
  stream_.Copy(kind, to, from, size);
  try {
    stream_.Synchronize();
  } catch (const Error&) {
    stream_.Drain();  // before the caller's memory is gone
    throw;
  }
}

// A list of one idle chunk. It is empty only if all the earlier ones have finished.
StagedChunks HostCopies::NextChunk(size_t size) {
  StagedChunks next;
  while (true) {
    // A device that keeps up with the host needs only a block or two.
    if (chunks_.empty() || (chunks_.size() < kMaxChunks && !chunks_.front().IsComplete())) {
      if (next.emplace_back(stream_.device(), size).capacity() >= size) return next;
      next.clear();
      if (chunks_.empty()) return next;
    }
    next.splice(next.end(), chunks_, chunks_.begin());
    next.front().Finish();
    if (next.front().capacity() >= size) return next;
    next.clear();
  }
}

}  // namespace tenon
