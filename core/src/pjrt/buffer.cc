#include "pjrt/objects.h"
#include "runtime/call_queue.h"
#include "runtime/interrupts.h"
#include "runtime/pace.h"
#include "runtime/transfer.h"

namespace tenon::pjrt {
namespace {

// Empty if there is no layout, which means row-major.
std::vector<int64_t> StridesOf(const ArrayType& type, const PJRT_Buffer_MemoryLayout* layout) {
  if (layout == nullptr) return {};
  if (layout->type == PJRT_Buffer_MemoryLayout_Type_Strides) {
    const PJRT_Buffer_MemoryLayout_Strides& strides = layout->strides;
    return {strides.byte_strides, strides.byte_strides + strides.num_byte_strides};
  }
  if (layout->tiled.num_tiles != 0) Fail(Code::kUnimplemented, "Tenon has no tiled layouts.");
  return type.Strides({layout->tiled.minor_to_major, layout->tiled.minor_to_major_size});
}

ArrayType Logical(const ArrayType& type) { return {type.element(), type.logical_dims()}; }

HostLifetime LifetimeOf(PJRT_HostBufferSemantics semantics) {
  const bool brief = semantics == PJRT_HostBufferSemantics_kImmutableOnlyDuringCall ||
                     semantics == PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes;
  return brief ? HostLifetime::kCall : HostLifetime::kBuffer;
}

void FromHostBuffer(PJRT_Client_BufferFromHostBuffer_Args& args) {
  PJRT_Memory* memory = ChooseMemory(args.client, args.device, args.memory);
  auto type = MakeType(args.type, {args.dims, args.num_dims}, args.device_layout);
  std::span<const int64_t> strides(args.byte_strides, args.num_byte_strides);
  std::vector<int64_t> moved;
  if (args.device_layout != nullptr) {
    moved = strides.empty() ? type->InMemoryOrder(Logical(*type).Strides())
                            : type->InMemoryOrder(strides);
    strides = moved;
  }
  Upload upload = CopyFromHost(*memory->holder, *type, args.data, strides,
                               LifetimeOf(args.host_buffer_semantics));
  args.buffer = new PJRT_Buffer(memory, std::move(type), std::move(upload.contents));
  args.done_with_host_buffer = NewEvent(std::move(upload.host_released));
}

void CreateView(PJRT_Client_CreateViewOfDeviceBuffer_Args& args) {
  PJRT_Memory* memory =
      ChooseMemory(args.client, args.device, TENON_HAS(args, memory) ? args.memory : nullptr);
  if (args.stream != 0) Fail(Code::kUnimplemented, "Tenon cannot wait for a foreign stream.");
  auto type = MakeType(args.element_type, {args.dims, args.num_dims}, nullptr);
  std::vector<int64_t> strides = StridesOf(*type, args.layout);
  // Axes in another order become the buffer's layout, so that the memory can be shared.
  if (!type->IsRowMajor(strides) && args.layout->type == PJRT_Buffer_MemoryLayout_Type_Tiled) {
    type = MakeType(args.element_type, {args.dims, args.num_dims}, args.layout);
    strides.clear();
  }
  Contents contents =
      ViewDeviceMemory(*memory->holder, *type, args.device_buffer_ptr, strides,
                       [callback = args.on_delete_callback, data = args.device_buffer_ptr,
                        user_arg = args.on_delete_callback_arg] {
                         if (callback != nullptr) callback(data, user_arg);
                       });
  args.buffer = new PJRT_Buffer(memory, std::move(type), std::move(contents));
}

void CreateUninitialized(PJRT_Client_CreateUninitializedBuffer_Args& args) {
  PJRT_Memory* memory = ChooseMemory(args.client, args.device, args.memory);
  const auto type =
      MakeType(args.shape_element_type, {args.shape_dims, args.shape_num_dims}, args.shape_layout);
  args.buffer = new PJRT_Buffer(memory, type, {memory->holder->Allocate(type->bytes()), {}});
}

void DestroyBuffer(PJRT_Buffer_Destroy_Args& args) { DestroyUnlessInherited(args.buffer); }
void DeleteBuffer(PJRT_Buffer_Delete_Args& args) { args.buffer->buffer.Delete(); }

// The client is about to wait for the buffer, and so will see its error. Throws if that would hang.
void ExpectRead(const Buffer& buffer) {
  if (buffer.ready() == nullptr || !buffer.device().is_synchronous()) return;
  AnnounceWait(buffer.ready());
  if (buffer.type().element().is_token()) return;
  buffer.ready()->OnComplete([](const Outcome& outcome) {
    if (outcome) outcome->MarkReported();
  });
}

// A client waits on futures of its own, and keeps one for each buffer. So all that shows of a wait
// may be a question about the buffer, asked without the host's lock.
bool MayWait(const Buffer& buffer) {
  return buffer.ready() != nullptr && !CurrentEnvironment().host->IsLockHeld();
}

// This is the only way to refuse one wait: the client would keep a failed future for all readers.
// It also asks this of a call's arguments, so it does not show that an error will be seen.
void BufferIsDeleted(PJRT_Buffer_IsDeleted_Args& args) {
  const Buffer& buffer = args.buffer->buffer;
  args.is_deleted = buffer.IsDeleted();
  if (args.is_deleted || !RunScope::IsOpen() || !MayWait(buffer)) return;
  args.is_deleted = OutcomeOf([&] { AnnounceWait(buffer.ready()); }).has_value();
}

// Calls `wait` with a flag that Ctrl-C sets, and without the lock that callbacks need.
template <typename Wait>
void WaitUnlocked(const Wait& wait) {
  Host& host = *CurrentEnvironment().host;
  const InterruptScope interrupts(host);
  host.Unlocked([&] { wait(interrupts.flag()); });
}

void BufferElementType(PJRT_Buffer_ElementType_Args& args) {
  args.type = static_cast<PJRT_Buffer_Type>(args.buffer->buffer.type().element().pjrt_code);
}

void Dimensions(PJRT_Buffer_Dimensions_Args& args) {
  SetList(args.buffer->buffer.type().logical_dims(), args.dims, args.num_dims);
}

void UnpaddedDimensions(PJRT_Buffer_UnpaddedDimensions_Args& args) {
  SetList(args.buffer->buffer.type().logical_dims(), args.unpadded_dims, args.num_dims);
}

void DynamicDimensions(PJRT_Buffer_DynamicDimensionIndices_Args& args) {
  args.dynamic_dim_indices = nullptr;
  args.num_dynamic_dims = 0;
}

void OnDeviceSize(PJRT_Buffer_OnDeviceSizeInBytes_Args& args) {
  args.on_device_size_in_bytes = args.buffer->buffer.type().bytes();
}

void BufferDevice(PJRT_Buffer_Device_Args& args) { args.device = args.buffer->memory->device; }
void BufferMemory(PJRT_Buffer_Memory_Args& args) { args.memory = args.buffer->memory; }

void IsOnCpu(PJRT_Buffer_IsOnCpu_Args& args) {
  args.is_on_cpu = args.buffer->buffer.device().has_host_memory();
}

void ReadyEvent(PJRT_Buffer_ReadyEvent_Args& args) {
  Pace::RecordWait();
  const Buffer& buffer = args.buffer->buffer;
  Outcome refusal = MayWait(buffer) ? OutcomeOf([&] { ExpectRead(buffer); }) : Outcome();
  if (buffer.IsDeleted()) {
    refusal = Error(Code::kInvalidArgument, "Buffer has been deleted or donated.");
  }
  EventPtr event = buffer.ready();
  if (refusal) {
    event = std::make_shared<Event>();
    event->Complete(std::move(refusal));
  } else if (event && buffer.type().element().is_token() && buffer.device().is_synchronous()) {
    // A token only gives an order, so the next call to take it must not get its call's error.
    event = std::make_shared<Event>();
    buffer.ready()->OnComplete([event](const Outcome&) { event->Complete(); });
  }
  args.event = NewEvent(std::move(event));
}

void ToHostBuffer(PJRT_Buffer_ToHostBuffer_Args& args) {
  const Buffer& buffer = args.src->buffer;
  const ArrayType& type = buffer.type();
  if (args.dst == nullptr) {
    args.dst_size = type.bytes();
    args.event = type.bytes() == 0 ? NewEvent(buffer.ready()) : nullptr;
    return;
  }
  if (args.dst_size < type.bytes()) {
    Fail(Code::kInvalidArgument, type.ToString(), " does not fit in ", args.dst_size, " bytes.");
  }
  // With no layout, the host gets the device's.
  const std::vector<int64_t> strides =
      type.InMemoryOrder(StridesOf(Logical(type), args.host_layout));
  if (!type.IsRowMajor(strides) && args.host_layout->type != PJRT_Buffer_MemoryLayout_Type_Tiled) {
    Fail(Code::kUnimplemented, "Give the host's layout as an order of dimensions, not as strides.");
  }
  Await(args.src->filled);
  ExpectRead(buffer);
  args.event = NewEvent(CopyToHost(buffer, args.dst, strides));
}

void CopyRawToHost(PJRT_Buffer_CopyRawToHost_Args& args) {
  Await(args.buffer->filled);
  args.event =
      NewEvent(CopyBytesToHost(args.buffer->buffer, args.dst, static_cast<size_t>(args.offset),
                               static_cast<size_t>(args.transfer_size)));
}

PJRT_Buffer* CopyBuffer(const PJRT_Buffer& source, PJRT_Device* device, PJRT_Memory* memory) {
  memory = ChooseMemory(source.memory->device->client, device, memory);
  Await(source.filled);
  // A callback cannot wait for room, since the copies may be waiting for it.
  if (source.buffer.ready() != nullptr && !RunScope::IsOpen()) {
    if (const EventPtr obstacle = ObstacleOutsideLanes()) {
      WaitUnlocked([&](const volatile int32_t* stop) { WaitUnlessStopped(obstacle, stop); });
    }
  }
  return new PJRT_Buffer(memory, source.buffer.shared_type(),
                         CopyToDevice(source.buffer, *memory->holder));
}

void BufferToDevice(PJRT_Buffer_CopyToDevice_Args& args) {
  args.dst_buffer = CopyBuffer(*args.buffer, args.dst_device, nullptr);
}

void BufferToMemory(PJRT_Buffer_CopyToMemory_Args& args) {
  args.dst_buffer = CopyBuffer(*args.buffer, nullptr, args.dst_memory);
}

// Later calls are left out, so that other threads cannot keep this waiting for ever.
void WaitForQueuedReaders(const Buffer& buffer, const volatile int32_t* stop) {
  for (const EventPtr& event : UnfinishedWork()) {
    while (buffer.HasReaders() && !event->WaitFor(std::chrono::milliseconds(1))) {
      if (stop != nullptr && __atomic_load_n(stop, __ATOMIC_RELAXED) != 0) return;
    }
  }
}

// Whoever asks for a host address in this way is about to read through it, or to write.
void UnsafePointer(PJRT_Buffer_UnsafePointer_Args& args) {
  const Buffer& buffer = args.buffer->buffer;
  // A callback's own call may be a reader.
  const bool has_readers = AnyWorkQueued() && !RunScope::IsOpen() && buffer.HasReaders();
  if (buffer.device().is_synchronous() && (has_readers || IsPending(buffer.ready()))) {
    AnnounceWait(buffer.ready());
    WaitUnlocked([&](const volatile int32_t* stop) {
      if (WaitUnlessStopped(buffer.ready(), stop) && has_readers)
        WaitForQueuedReaders(buffer, stop);
    });
  }
  args.buffer_pointer = reinterpret_cast<uintptr_t>(args.buffer->buffer.Address());
}

void DataPointer(PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args& args) {
  args.device_memory_ptr = args.buffer->buffer.Address();
}

void AddReference(PJRT_Buffer_IncreaseExternalReferenceCount_Args& args) {
  ExpectRead(args.buffer->buffer);
  args.buffer->buffer.AddExternalReference();
}

void DropReference(PJRT_Buffer_DecreaseExternalReferenceCount_Args& args) {
  args.buffer->buffer.DropExternalReference();
}

void GetMemoryLayout(PJRT_Buffer_GetMemoryLayout_Args& args) {
  PJRT_Buffer& self = *args.buffer;
  std::call_once(self.layout_listed,
                 [&] { self.minor_to_major = self.buffer.type().MinorToMajor(); });
  args.layout = {};
  args.layout.struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE;
  args.layout.type = PJRT_Buffer_MemoryLayout_Type_Tiled;
  args.layout.tiled.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE;
  SetList(self.minor_to_major, args.layout.tiled.minor_to_major,
          args.layout.tiled.minor_to_major_size);
}

}  // namespace

std::shared_ptr<const ArrayType> MakeType(PJRT_Buffer_Type element, std::span<const int64_t> dims,
                                          const PJRT_Buffer_MemoryLayout* layout) {
  const ElementType& type = ElementType::FromPjrt(element);
  if (layout == nullptr) return std::make_shared<const ArrayType>(type, dims);
  const ArrayType plain(type, dims);
  const bool is_row_major = plain.IsRowMajor(StridesOf(plain, layout));
  std::span<const int64_t> minor_to_major;
  if (layout->type == PJRT_Buffer_MemoryLayout_Type_Tiled) {
    minor_to_major = {layout->tiled.minor_to_major, layout->tiled.minor_to_major_size};
  } else if (!is_row_major) {
    Fail(Code::kUnimplemented,
         "Give the device's layout as an order of dimensions, not as strides.");
  }
  return std::make_shared<const ArrayType>(type, dims, minor_to_major);
}

PJRT_Memory* ChooseMemory(const PJRT_Client* client, PJRT_Device* device, PJRT_Memory* memory) {
  if (memory == nullptr && device != nullptr) memory = FindMemory(*device, "");
  if (memory == nullptr || memory->device->client != client) {
    Fail(Code::kInvalidArgument, "A buffer needs a device or a memory of its own client.");
  }
  return memory;
}

void BindBuffers(PJRT_Api& api) {
  TENON_BIND(api, PJRT_Client_BufferFromHostBuffer, FromHostBuffer);
  TENON_BIND_TO(api, PJRT_Client_CreateViewOfDeviceBuffer, CreateView, buffer);
  TENON_BIND(api, PJRT_Client_CreateUninitializedBuffer, CreateUninitialized);
  TENON_BIND(api, PJRT_Buffer_Destroy, DestroyBuffer);
  TENON_BIND(api, PJRT_Buffer_Delete, DeleteBuffer);
  TENON_BIND(api, PJRT_Buffer_IsDeleted, BufferIsDeleted);
  TENON_BIND(api, PJRT_Buffer_ElementType, BufferElementType);
  TENON_BIND(api, PJRT_Buffer_Dimensions, Dimensions);
  TENON_BIND(api, PJRT_Buffer_UnpaddedDimensions, UnpaddedDimensions);
  TENON_BIND(api, PJRT_Buffer_DynamicDimensionIndices, DynamicDimensions);
  TENON_BIND(api, PJRT_Buffer_OnDeviceSizeInBytes, OnDeviceSize);
  TENON_BIND(api, PJRT_Buffer_GetMemoryLayout, GetMemoryLayout);
  TENON_BIND(api, PJRT_Buffer_Device, BufferDevice);
  TENON_BIND(api, PJRT_Buffer_Memory, BufferMemory);
  TENON_BIND(api, PJRT_Buffer_IsOnCpu, IsOnCpu);
  TENON_BIND(api, PJRT_Buffer_ReadyEvent, ReadyEvent);
  TENON_BIND(api, PJRT_Buffer_ToHostBuffer, ToHostBuffer);
  TENON_BIND(api, PJRT_Buffer_CopyRawToHost, CopyRawToHost);
  TENON_BIND(api, PJRT_Buffer_CopyToDevice, BufferToDevice);
  TENON_BIND(api, PJRT_Buffer_CopyToMemory, BufferToMemory);
  TENON_BIND(api, PJRT_Buffer_UnsafePointer, UnsafePointer);
  TENON_BIND(api, PJRT_Buffer_OpaqueDeviceMemoryDataPointer, DataPointer);
  TENON_BIND(api, PJRT_Buffer_IncreaseExternalReferenceCount, AddReference);
  TENON_BIND(api, PJRT_Buffer_DecreaseExternalReferenceCount, DropReference);
}

}  // namespace tenon::pjrt
