/* Makes the calls that other PJRT clients make, in their order, and checks what each relies on.
 *
 *     replay_clients LIBRARY r|zml|gomlx */
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt_c_api.h"

static const PJRT_Api* api;

static const int64_t dims[] = {2, 3};
static const float by_rows[] = {1, 2, 3, 4, 5, 6}, by_columns[] = {1, 4, 2, 5, 3, 6};
static const float negated[] = {-1, -2, -3, -4, -5, -6};
static char negation[] =
    "func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {\n"
    "  %y = stablehlo.negate %x : tensor<2x3xf32>\n"
    "  return %y : tensor<2x3xf32>\n}";

static void check(const char* function, PJRT_Error* error) {
  if (error == NULL) return;
  PJRT_Error_Message_Args text = {.struct_size = sizeof text, .error = error};
  api->PJRT_Error_Message(&text);
  fprintf(stderr, "%s: %.*s\n", function, (int)text.message_size, text.message);
  exit(EXIT_FAILURE);
}

#define ARGS(function, args, ...) \
  PJRT_##function##_Args args = {.struct_size = PJRT_##function##_Args_STRUCT_SIZE, __VA_ARGS__}
#define CALL(function, args, ...)    \
  ARGS(function, args, __VA_ARGS__); \
  check(#function, api->PJRT_##function(&args))
#define REFUSED(function, args, ...) \
  ARGS(function, args, __VA_ARGS__); \
  assert(api->PJRT_##function(&args) != NULL)

static PJRT_Client* client;
static PJRT_Device* device;

static void start(int64_t count) {
  const PJRT_NamedValue option = {.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                                  .name = "cpu_device_count",
                                  .name_size = strlen("cpu_device_count"),
                                  .type = PJRT_NamedValue_kInt64,
                                  .int64_value = count,
                                  .value_size = 1};
  CALL(Plugin_Initialize, initialized, .extension_start = NULL);
  CALL(Client_Create, created, .create_options = &option, .num_options = count > 1);
  client = created.client;
  CALL(Client_AddressableDevices, listed, .client = client);
  assert(listed.num_addressable_devices == (size_t)count);
  device = listed.addressable_devices[0];
}

static PJRT_Buffer_MemoryLayout ordered(const int64_t* minor_to_major) {
  return (PJRT_Buffer_MemoryLayout){
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled,
      .tiled = {.minor_to_major = minor_to_major, .minor_to_major_size = 2}};
}

static void expect(PJRT_Buffer* buffer, PJRT_Buffer_MemoryLayout* layout, const float* expected) {
  float found[6];
  CALL(Buffer_ToHostBuffer, read, .src = buffer, .host_layout = layout, .dst = found,
       .dst_size = sizeof found);
  CALL(Event_Await, awaited, .event = read.event);
  assert(memcmp(found, expected, sizeof found) == 0);
}

static PJRT_Buffer* negate(PJRT_Buffer* argument) {
  const PJRT_Program program = {.struct_size = PJRT_Program_STRUCT_SIZE,
                                .code = negation,
                                .code_size = strlen(negation),
                                .format = "mlir",
                                .format_size = 4};
  CALL(Client_Compile, compiled, .client = client, .program = &program);
  PJRT_ExecuteOptions options = {.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  PJRT_Buffer *result = NULL, **results = &result, *const *arguments = &argument;
  CALL(LoadedExecutable_Execute, ran, .executable = compiled.executable, .options = &options,
       .argument_lists = &arguments, .num_devices = 1, .num_args = 1, .output_lists = &results);
  return result;
}

static int64_t minor_axis(PJRT_Buffer* buffer) {
  CALL(Buffer_GetMemoryLayout, got, .buffer = buffer);
  assert(got.layout.type == PJRT_Buffer_MemoryLayout_Type_Tiled && got.layout.tiled.num_tiles == 0);
  assert(got.layout.tiled.minor_to_major_size == 2);
  return got.layout.tiled.minor_to_major[0];
}

/* R's matrices lie by columns. It reads a buffer as that lies, and asks for its layout to reorder
 * it. */
static void as_r(void) {
  start(3);
  const int64_t strides[] = {4, 8};
  CALL(Client_BufferFromHostBuffer, put, .client = client, .data = by_columns,
       .type = PJRT_Buffer_Type_F32, .dims = dims, .num_dims = 2, .byte_strides = strides,
       .num_byte_strides = 2, .device = device);
  PJRT_Buffer* result = negate(put.buffer);
  assert(minor_axis(result) == 1);
  expect(result, NULL, negated);
}

/* ZML streams a checkpoint into buffers that it has already retrieved. */
static void as_zml(void) {
  start(4);
  CALL(Device_DefaultMemory, place, .device = device);
  CALL(Client_DmaMap, mapped, .client = client, .data = (void*)by_rows, .size = sizeof by_rows);
  const PJRT_ShapeSpec shape = {PJRT_ShapeSpec_STRUCT_SIZE, NULL, dims, 2, PJRT_Buffer_Type_F32};
  PJRT_ShapeSpec shapes[] = {shape, shape, shape};
  CALL(Client_CreateBuffersForAsyncHostToDevice, made, .client = client, .shape_specs = shapes,
       .num_shape_specs = 3, .memory = place.memory);
#define MANAGE(how, function, args, ...)                 \
  how(AsyncHostToDeviceTransferManager_##function, args, \
      .transfer_manager = made.transfer_manager, __VA_ARGS__)
  MANAGE(CALL, BufferCount, count);
  MANAGE(CALL, BufferSize, size, .buffer_index = 1);
  MANAGE(CALL, Device, owner);
  assert(count.buffer_count == 3 && size.buffer_size == sizeof by_rows &&
         owner.device_out == device);
  PJRT_Buffer* buffers[3];
  PJRT_Event* events[3];
  for (int i = 0; i < 3; ++i) {
    MANAGE(CALL, RetrieveBuffer, got, .buffer_index = i);
    CALL(Buffer_ReadyEvent, ready, .buffer = got.buffer_out);
    buffers[i] = got.buffer_out;
    events[i] = ready.event;
  }
  MANAGE(CALL, TransferData, tail, .data = by_rows + 2, .offset = 8, .transfer_size = 16);
  MANAGE(REFUSED, TransferData, beyond, .data = by_rows, .offset = 8, .transfer_size = 24);
  CALL(Event_IsReady, early, .event = events[0]);
  assert(!early.is_ready);
  MANAGE(CALL, TransferData, head, .data = by_rows, .transfer_size = 8, .is_last_transfer = true);
  MANAGE(REFUSED, TransferData, late, .data = by_rows, .transfer_size = 8);
  MANAGE(CALL, SetBufferError, failed, .buffer_index = 1, .error_code = PJRT_Error_Code_DATA_LOSS,
         .error_message = "short file", .error_message_size = 10);
  MANAGE(CALL, Destroy, destroyed);
  CALL(Client_DmaUnmap, unmapped, .client = client, .data = (void*)by_rows);
  expect(negate(buffers[0]), NULL, negated);
  REFUSED(Event_Await, with_error, .event = events[1]);
  REFUSED(Event_Await, never_filled, .event = events[2]);
}

/* GoMLX names the host's layout when it reads, and views a CPU's buffer in place. */
static void as_gomlx(void) {
  start(1);
  const int64_t row_major[] = {1, 0}, column_major[] = {0, 1};
  PJRT_Buffer_MemoryLayout host = ordered(row_major), other = ordered(column_major);
  for (int minor = 0; minor < 2; ++minor) {
    CALL(Client_BufferFromHostBuffer, put, .client = client, .data = by_rows,
         .type = PJRT_Buffer_Type_F32, .dims = dims, .num_dims = 2, .device = device,
         .device_layout = minor ? NULL : &other);
    CALL(Buffer_Dimensions, sizes, .buffer = put.buffer);
    assert(minor_axis(put.buffer) == minor && memcmp(sizes.dims, dims, sizeof dims) == 0);
    expect(put.buffer, &host, by_rows);
    expect(put.buffer, &other, by_columns);
    CALL(Buffer_UnsafePointer, viewed, .buffer = put.buffer);
    assert(memcmp((void*)viewed.buffer_pointer, minor ? by_rows : by_columns, sizeof by_rows) == 0);
    if (minor) expect(negate(put.buffer), &host, negated);
  }
}

int main(int count, char** arguments) {
  assert(count == 3);
  api = ((const PJRT_Api* (*)(void))dlsym(dlopen(arguments[1], RTLD_NOW), "GetPjrtApi"))();
  const char* name = arguments[2];
  strcmp(name, "r") == 0 ? as_r() : strcmp(name, "zml") == 0 ? as_zml() : as_gomlx();
  CALL(Client_Destroy, destroyed, .client = client);
  puts("replayed");
}
