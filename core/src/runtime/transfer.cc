#include "runtime/transfer.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/strided_copy.h"
#include "runtime/call_queue.h"
#include "runtime/lending.h"

namespace tenon {
namespace {

constexpr size_t kMinSharedCopyBytes = size_t{1} << 20U;

bool IsAligned(const void* data, size_t alignment) {
  return reinterpret_cast<uintptr_t>(data) % alignment == 0;
}

// Writes the array as kernels expect it: row-major, and zero above the bits of narrow elements.
void Normalise(const ArrayType& type, std::byte* to, const void* from,
               std::span<const int64_t> strides) {
  if (type.IsRowMajor(strides)) {
    std::memcpy(to, from, type.bytes());
  } else {
    StridedCopy(type, to, type.Strides(), static_cast<const std::byte*>(from), strides);
  }
  if (type.element().is_sub_byte()) {
    const auto mask = static_cast<std::byte>((1U << type.element().bits) - 1);
    for (std::byte& element : std::span(to, type.bytes())) element &= mask;
  }
}

bool IsNormal(const ArrayType& type, std::span<const int64_t> strides) {
  return type.IsRowMajor(strides) && !type.element().is_sub_byte();
}

// `data` may change as soon as this returns.
Contents UploadBytes(Device& device, const void* data, size_t size) {
  const std::shared_ptr<Storage> storage = device.Allocate(size);
  Device::Lease lease(device);
  HostCopies copies(lease.upload_stream());
  copies.ToDevice(storage->data(), data, size);
  InFlight work{
      .keep_alive = {storage}, .copies = copies.HandOver(lease.stream()), .is_upload = true};
  return {storage, lease.Finish(std::move(work))};
}

// Whether a queued call has yet to compute it. Throws if that call failed.
bool IsQueued(const Buffer& buffer) {
  if (!buffer.device().is_synchronous()) return false;
  if (IsPending(buffer.ready())) return true;
  Await(buffer.ready());
  return false;
}

// Calls `read` with the bytes of such a buffer, once it has them. The client may hold a lock that
// the call's callbacks need, so it cannot be made to wait.
EventPtr ReadLater(const Buffer& buffer, std::function<void(const std::byte*)> read) {
  Work work{.inputs = {buffer.ready()}};
  work.run = [source = std::make_shared<ReadHold>(buffer.Read()), ready = buffer.ready(),
              read = std::move(read)](const volatile int32_t* /*stop*/) {
    Await(ready);
    read(source->data());
  };
  return Enqueue(std::move(work)).results;
}

}  // namespace

Upload CopyFromHost(Device& device, const ArrayType& type, const void* data,
                    std::span<const int64_t> strides, HostLifetime lifetime) {
  const size_t size = type.bytes();
  if (size == 0) return {{device.Allocate(0), nullptr}, nullptr};
  if (data == nullptr) Fail(Code::kInvalidArgument, "The data of ", type.ToString(), " is null.");
  const bool normal = IsNormal(type, strides);

  if (device.has_host_memory()) {
    // Kernels need less alignment. But programs change NumPy arrays after passing them to JAX, and
    // get away with it wherever stock JAX copies, so this shares only what stock JAX shares.
    if (normal && lifetime == HostLifetime::kBuffer && IsAligned(data, kAlignment)) {
      auto released = std::make_shared<Event>();
      auto storage = std::make_shared<Storage>(data, size, [released] { released->Complete(); });
      return {{std::move(storage), nullptr}, released};
    }
    // The driver shares a long copy among its threads, unless they have a program to run.
    if (normal && size >= kMinSharedCopyBytes && device.is_synchronous() && !AnyWorkQueued()) {
      return {UploadBytes(device, data, size), nullptr};
    }
    std::shared_ptr<Storage> storage = device.Allocate(size);
    Normalise(type, storage->data(), data, strides);
    return {{std::move(storage), nullptr}, nullptr};
  }

  if (normal) return {UploadBytes(device, data, size), nullptr};
  std::vector<std::byte> normalised(size);
  Normalise(type, normalised.data(), data, strides);
  return {UploadBytes(device, normalised.data(), size), nullptr};
}

Contents ViewDeviceMemory(Device& device, const ArrayType& type, const void* data,
                          std::span<const int64_t> strides, std::function<void()> on_release) {
  const bool usable =
      type.bytes() == 0 ||
      (data != nullptr && IsNormal(type, strides) &&
       (IsAligned(data, type.element().bytes()) || (device.has_host_memory() && LendsUnaligned())));
  if (usable)
    return {std::make_shared<Storage>(data, type.bytes(), std::move(on_release)), nullptr};
  if (!device.has_host_memory()) {
    Fail(Code::kUnimplemented, "Tenon can view device memory only if it is aligned and row-major.");
  }
  if (views_must_share && !IsAligned(data, type.element().bytes())) {
    // JAX looks for "is not aligned to".
    Fail(Code::kInvalidArgument, "The data is not aligned to ", type.element().bytes(), " bytes.");
  }
  Upload copy = CopyFromHost(device, type, data, strides, HostLifetime::kCall);
  if (on_release) on_release();
  return std::move(copy.contents);
}

EventPtr CopyToHost(const Buffer& buffer, void* to, std::span<const int64_t> strides) {
  const ArrayType& type = buffer.type();
  if (type.IsRowMajor(strides)) return CopyBytesToHost(buffer, to, 0, type.bytes());
  if (IsQueued(buffer)) {
    AnnounceWait(buffer.ready());
    return ReadLater(buffer, [type, to, strides = std::vector(strides.begin(), strides.end())](
                                 const std::byte* from) {
      StridedCopy(type, static_cast<std::byte*>(to), strides, from, type.Strides());
    });
  }
  std::vector<std::byte> staging(type.bytes());
  Await(CopyBytesToHost(buffer, staging.data(), 0, staging.size()));
  StridedCopy(type, static_cast<std::byte*>(to), strides, staging.data(), type.Strides());
  return nullptr;
}

EventPtr CopyBytesToHost(const Buffer& buffer, void* to, size_t offset, size_t size) {
  const size_t total = buffer.type().bytes();
  if (offset > total || size > total - offset) {
    Fail(Code::kInvalidArgument, "Cannot read ", size, " bytes at offset ", offset,
         " of a buffer of ", total, " bytes.");
  }
  if (IsQueued(buffer)) {
    AnnounceWait(buffer.ready());
    return ReadLater(buffer, [=](const std::byte* from) {
      std::copy_n(from + offset, size, static_cast<std::byte*>(to));
    });
  }
  const ReadHold source = buffer.Read();
  Device::Lease lease(buffer.device());
  lease.copies().ToHost(to, source.data() + offset, size);
  return lease.Finish({{source.storage()}, {buffer.ready()}});
}

Contents CopyToDevice(const Buffer& buffer, Device& device) {
  const ArrayType& type = buffer.type();
  if (IsQueued(buffer) && device.is_synchronous() && device.has_host_memory()) {
    const std::shared_ptr<Storage> copy = device.Defer(type.bytes());
    // By the time that this runs, there may be no client, and so no `Device`.
    return {copy, ReadLater(buffer, [copy, hardware = device.hardware()](const std::byte* from) {
              Storage memory(hardware, copy->size());
              copy->TakeOver(memory);
              std::memcpy(copy->data(), from, copy->size());
            })};
  }
  const ReadHold source = buffer.Read();
  if (&buffer.device() == &device) {
    const std::shared_ptr<Storage> copy = device.Allocate(type.bytes());
    Device::Lease lease(device);
    lease.stream().Copy(TENON_COPY_ON_DEVICE, copy->data(), source.data(), type.bytes());
    return {copy, lease.Finish({{copy, source.storage()}, {buffer.ready()}})};
  }
  if (buffer.device().has_host_memory()) {
    Await(buffer.ready());
    return CopyFromHost(device, type, source.data(), {}, HostLifetime::kCall).contents;
  }
  if (device.has_host_memory()) {
    const std::shared_ptr<Storage> copy = device.Allocate(type.bytes());
    Await(CopyBytesToHost(buffer, copy->data(), 0, type.bytes()));
    return {copy, nullptr};
  }
  std::vector<std::byte> on_host(type.bytes());
  Await(CopyBytesToHost(buffer, on_host.data(), 0, on_host.size()));
  return UploadBytes(device, on_host.data(), on_host.size());
}

}  // namespace tenon
