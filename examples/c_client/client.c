/* Runs StableHLO on Tenon through the PJRT C API, with no Python in this process.
 *
 *     client LIBRARY PROGRAM.mlir [SAVE_AS]     compiles, runs, and may save the executable
 *     client LIBRARY SAVED                      runs a saved executable
 *
 * The program takes two tensor<4xf32> and returns one. See docs/other-clients.md. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt_c_api.h"

enum { LENGTH = 4 };

static const PJRT_Api* api;

static void fail(const char* subject, const char* problem) {
  fprintf(stderr, "%s: %s\n", subject, problem);
  exit(EXIT_FAILURE);
}

static void check(const char* function, PJRT_Error* error) {
  if (error == NULL) return;
  PJRT_Error_Message_Args text = {.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE,
                                  .error = error};
  api->PJRT_Error_Message(&text);
  fprintf(stderr, "%s: %.*s\n", function, (int)text.message_size, text.message);
  exit(EXIT_FAILURE);
}

/* Every PJRT function takes one struct, and leaves its results there. This declares it as `args`.
 */
#define CALL(function, args, ...)                                                   \
  function##_Args args = {.struct_size = function##_Args_STRUCT_SIZE, __VA_ARGS__}; \
  check(#function, api->function(&args))

static void load_library(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) fail("dlopen", dlerror());
  const PJRT_Api* (*get_api)(void) = (const PJRT_Api* (*)(void))dlsym(library, "GetPjrtApi");
  if (get_api == NULL || (api = get_api()) == NULL) fail(path, "not a PJRT library");
  CALL(PJRT_Plugin_Initialize, initialized, .extension_start = NULL);
}

static char* read_file(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  if (file == NULL || fseek(file, 0, SEEK_END) != 0) fail(path, "cannot be opened");
  *size = (size_t)ftell(file);
  rewind(file);
  char* bytes = malloc(*size);
  if (bytes == NULL || fread(bytes, 1, *size, file) != *size) fail(path, "cannot be read");
  fclose(file);
  return bytes;
}

static PJRT_LoadedExecutable* load_program(PJRT_Client* client, const char* path) {
  size_t size = 0;
  char* bytes = read_file(path, &size);
  const char* suffix = strrchr(path, '.');
  PJRT_LoadedExecutable* executable = NULL;
  if (suffix != NULL && strcmp(suffix, ".mlir") == 0) {
    const PJRT_Program program = {.struct_size = PJRT_Program_STRUCT_SIZE,
                                  .code = bytes,
                                  .code_size = size,
                                  .format = "mlir",
                                  .format_size = strlen("mlir")};
    CALL(PJRT_Client_Compile, compiled, .client = client, .program = &program);
    executable = compiled.executable;
  } else {
    CALL(PJRT_Executable_DeserializeAndLoad, loaded, .client = client,
         .serialized_executable = bytes, .serialized_executable_size = size);
    executable = loaded.loaded_executable;
  }
  free(bytes);
  return executable;
}

static void save(PJRT_LoadedExecutable* loaded, const char* path) {
  CALL(PJRT_LoadedExecutable_GetExecutable, got, .loaded_executable = loaded);
  CALL(PJRT_Executable_Serialize, saved, .executable = got.executable);
  FILE* file = fopen(path, "wb");
  if (file == NULL || fwrite(saved.serialized_bytes, saved.serialized_bytes_size, 1, file) != 1 ||
      fclose(file) != 0) {
    fail(path, "cannot be written");
  }
  saved.serialized_executable_deleter(saved.serialized_executable);
  CALL(PJRT_Executable_Destroy, destroyed, .executable = got.executable);
}

static void wait_for(PJRT_Event* event) {
  CALL(PJRT_Event_Await, awaited, .event = event);
  CALL(PJRT_Event_Destroy, destroyed, .event = event);
}

static PJRT_Buffer* upload(PJRT_Client* client, const float* values) {
  const int64_t dims[] = {LENGTH};
  CALL(PJRT_Client_AddressableDevices, devices, .client = client);
  CALL(PJRT_Client_BufferFromHostBuffer, made, .client = client, .data = values,
       .type = PJRT_Buffer_Type_F32, .dims = dims, .num_dims = 1,
       .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
       .device = devices.addressable_devices[0]);
  wait_for(made.done_with_host_buffer);
  return made.buffer;
}

static void run(PJRT_Client* client, PJRT_LoadedExecutable* executable) {
  CALL(PJRT_LoadedExecutable_GetExecutable, got, .loaded_executable = executable);
  CALL(PJRT_Executable_NumOutputs, counted, .executable = got.executable);
  CALL(PJRT_Executable_Destroy, released, .executable = got.executable);
  if (counted.num_outputs != 1) fail("The program", "must have one result");

  const float x[LENGTH] = {1, 2, 3, 4};
  const float y[LENGTH] = {10, 20, 30, 40};
  PJRT_Buffer* buffers[] = {upload(client, x), upload(client, y), NULL};
  PJRT_Buffer* const* arguments = &buffers[0];
  PJRT_Buffer** results = &buffers[2];
  PJRT_ExecuteOptions options = {.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  CALL(PJRT_LoadedExecutable_Execute, executed, .executable = executable, .options = &options,
       .argument_lists = &arguments, .num_devices = 1, .num_args = 2, .output_lists = &results);

  float result[LENGTH] = {0};
  CALL(PJRT_Buffer_ToHostBuffer, read, .src = results[0], .dst = result, .dst_size = sizeof result);
  wait_for(read.event);
  printf("%g %g %g %g\n", result[0], result[1], result[2], result[3]);
  for (int i = 0; i < 3; ++i) {
    CALL(PJRT_Buffer_Destroy, destroyed, .buffer = buffers[i]);
  }
}

int main(int count, char** arguments) {
  if (count != 3 && count != 4) fail("usage", "client LIBRARY PROGRAM.mlir|SAVED [SAVE_AS]");
  load_library(arguments[1]);
  CALL(PJRT_Client_Create, created, .num_options = 0);
  PJRT_LoadedExecutable* executable = load_program(created.client, arguments[2]);
  run(created.client, executable);
  if (count == 4) save(executable, arguments[3]);
  CALL(PJRT_LoadedExecutable_Destroy, unloaded, .executable = executable);
  CALL(PJRT_Client_Destroy, closed, .client = created.client);
  return EXIT_SUCCESS;
}
