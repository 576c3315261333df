// Buffers that a client fills piece by piece, as when it streams a checkpoint from a file.
#include <cstring>
#include <mutex>

#include "pjrt/objects.h"

struct PJRT_AsyncHostToDeviceTransferManager {
  struct Target {
    std::shared_ptr<tenon::Storage> storage;  // until the last transfer
    size_t bytes;
    tenon::EventPtr filled;
    std::unique_ptr<PJRT_Buffer> buffer;  // until it is retrieved
  };

  PJRT_Memory* memory = nullptr;
  std::mutex mutex;
  std::vector<Target> targets;
};

namespace tenon::pjrt {
namespace {

using Manager = PJRT_AsyncHostToDeviceTransferManager;

void CreateManager(PJRT_Client_CreateBuffersForAsyncHostToDevice_Args& args) {
  auto manager = std::make_unique<Manager>();
  PJRT_Memory* memory = manager->memory = ChooseMemory(args.client, nullptr, args.memory);
  for (size_t i = 0; i < args.num_shape_specs; ++i) {
    const PJRT_ShapeSpec& shape = args.shape_specs[i];
    auto type = MakeType(shape.element_type, {shape.dims, shape.num_dims},
                         i < args.num_device_layouts ? args.device_layouts[i] : nullptr);
    const size_t bytes = type->bytes();
    const Contents contents{memory->holder->Allocate(bytes), std::make_shared<Event>()};
    auto buffer = std::make_unique<PJRT_Buffer>(memory, std::move(type), contents);
    buffer->filled = contents.ready;
    manager->targets.push_back({contents.storage, bytes, contents.ready, std::move(buffer)});
  }
  args.transfer_manager = manager.release();
}

Manager::Target& TargetAt(Manager& manager, int index) {
  if (index < 0 || index >= std::ssize(manager.targets)) {
    Fail(Code::kInvalidArgument, "There is no buffer ", index, " among ", manager.targets.size(),
         ".");
  }
  return manager.targets[static_cast<size_t>(index)];
}

// The memory, which only the call that ends the buffer's transfers takes away.
std::shared_ptr<Storage> OpenStorage(Manager& manager, int index, bool ends) {
  const std::scoped_lock lock(manager.mutex);
  std::shared_ptr<Storage>& storage = TargetAt(manager, index).storage;
  if (storage == nullptr) {
    Fail(Code::kFailedPrecondition, "Buffer ", index, " has had its last transfer, or an error.");
  }
  return ends ? std::move(storage) : storage;
}

void UploadPiece(Device& device, std::byte* to, const void* from, size_t size) {
  if (size == 0) return;
  if (device.has_host_memory()) {
    std::memcpy(to, from, size);
    return;
  }
  Device::Lease lease(device);
  HostCopies copies(lease.upload_stream());
  copies.ToDevice(to, from, size);
  copies.Wait();
  lease.Finish({});
}

void TransferData(PJRT_AsyncHostToDeviceTransferManager_TransferData_Args& args) {
  Manager& manager = *args.transfer_manager;
  const Manager::Target& target = TargetAt(manager, args.buffer_index);
  const auto offset = static_cast<size_t>(args.offset);
  const auto size = static_cast<size_t>(args.transfer_size);
  if (offset > target.bytes || size > target.bytes - offset) {
    Fail(Code::kInvalidArgument, args.transfer_size, " bytes at ", args.offset,
         " do not fit in a buffer of ", target.bytes, ".");
  }
  const auto storage = OpenStorage(manager, args.buffer_index, args.is_last_transfer);
  const Outcome outcome = OutcomeOf(
      [&] { UploadPiece(*manager.memory->holder, storage->data() + offset, args.data, size); });
  if (args.is_last_transfer) target.filled->Complete(outcome);
  if (outcome) throw Error(*outcome);
  args.done_with_h2d_transfer = NewEvent(nullptr);
}

void SetBufferError(PJRT_AsyncHostToDeviceTransferManager_SetBufferError_Args& args) {
  OpenStorage(*args.transfer_manager, args.buffer_index, /*ends=*/true);
  const std::string message(args.error_message, args.error_message_size);
  TargetAt(*args.transfer_manager, args.buffer_index)
      .filled->Complete(Error(static_cast<Code>(args.error_code), message));
}

void RetrieveBuffer(PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer_Args& args) {
  const std::scoped_lock lock(args.transfer_manager->mutex);
  args.buffer_out = TargetAt(*args.transfer_manager, args.buffer_index).buffer.release();
  if (args.buffer_out == nullptr) {
    Fail(Code::kFailedPrecondition, "Buffer ", args.buffer_index, " has been retrieved already.");
  }
}

void DestroyManager(PJRT_AsyncHostToDeviceTransferManager_Destroy_Args& args) {
  const std::unique_ptr<Manager> manager(args.transfer_manager);
  if (manager == nullptr) return;
  for (const Manager::Target& target : manager->targets) {
    if (target.storage == nullptr) continue;
    target.filled->Complete(Error(Code::kFailedPrecondition,
                                  "The transfer manager was destroyed before the last transfer."));
  }
}

void ManagerDevice(PJRT_AsyncHostToDeviceTransferManager_Device_Args& args) {
  args.device_out = args.transfer_manager->memory->device;
}

void BufferCount(PJRT_AsyncHostToDeviceTransferManager_BufferCount_Args& args) {
  args.buffer_count = args.transfer_manager->targets.size();
}

void BufferSize(PJRT_AsyncHostToDeviceTransferManager_BufferSize_Args& args) {
  args.buffer_size = TargetAt(*args.transfer_manager, args.buffer_index).bytes;
}

// For hints. A transfer takes any memory, and stages it where a device needs that.
template <typename Args>
void Ignore(Args& /*args*/) {}

}  // namespace

void BindTransferManager(PJRT_Api& api) {
  TENON_BIND(api, PJRT_Client_CreateBuffersForAsyncHostToDevice, CreateManager);
  TENON_BIND(api, PJRT_AsyncHostToDeviceTransferManager_Destroy, DestroyManager);
  TENON_BIND(api, PJRT_AsyncHostToDeviceTransferManager_TransferData, TransferData);
  TENON_BIND(api, PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer, RetrieveBuffer);
  TENON_BIND(api, PJRT_AsyncHostToDeviceTransferManager_Device, ManagerDevice);
  TENON_BIND(api, PJRT_AsyncHostToDeviceTransferManager_BufferCount, BufferCount);
  TENON_BIND(api, PJRT_AsyncHostToDeviceTransferManager_BufferSize, BufferSize);
  TENON_BIND(api, PJRT_AsyncHostToDeviceTransferManager_SetBufferError, SetBufferError);
  TENON_BIND(api, PJRT_AsyncHostToDeviceTransferManager_AddMetadata, Ignore);
  TENON_BIND(api, PJRT_Client_DmaMap, Ignore);
  TENON_BIND(api, PJRT_Client_DmaUnmap, Ignore);
}

}  // namespace tenon::pjrt
