// Uses the C API as a client with no Python would.
#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <future>
#include <random>

#include "fails_with.h"
#include "fake_driver.h"
#include "pjrt/api.h"
#include "pjrt/messages.h"
#include "pjrt/protobuf.h"
#include "programs.h"
#include "runtime/exit_hook.h"

// Calls an entry with the members given, and evaluates to its arguments.
#define CALL(name, ...) \
  Call(Api().name, name##_Args{.struct_size = name##_Args_STRUCT_SIZE, __VA_ARGS__})

namespace tenon::testing {
namespace {

using pjrt::ProtoWriter;

EchoHost& PjrtHost() {
  static EchoHost host;
  return host;
}

const PJRT_Api& Api() { return *pjrt::GetApi({&PjrtHost(), {1, 2, 3}}); }

template <typename Args>
Args Call(PJRT_Error* (*entry)(Args*), Args args) {
  PJRT_Error* error = entry(&args);
  if (error == nullptr) return args;
  PJRT_Error_Message_Args message{PJRT_Error_Message_Args_STRUCT_SIZE, nullptr, error};
  Api().PJRT_Error_Message(&message);
  const Error copy(static_cast<Code>(CALL(PJRT_Error_GetCode, .error = error).code),
                   {message.message, message.message_size});
  PJRT_Error_Destroy_Args destroy{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  Api().PJRT_Error_Destroy(&destroy);
  throw copy;
}

PJRT_Client* NewClient(const char* driver = FAKE_DRIVER) {
  std::vector<PJRT_NamedValue> options(3);
  options[0] = {.name = "backend", .string_value = "fake", .value_size = 4};
  options[1] = {.name = "driver_library", .string_value = driver, .value_size = strlen(driver)};
  options[2] = {.name = "device_count", .type = PJRT_NamedValue_kInt64, .int64_value = 2};
  for (PJRT_NamedValue& option : options) option.name_size = strlen(option.name);
  return CALL(PJRT_Client_Create, .create_options = options.data(), .num_options = 3).client;
}

PJRT_LoadedExecutable* CompileFor(PJRT_Client* client, Bytes code, const ProtoWriter& options) {
  const PJRT_Program program{
      PJRT_Program_STRUCT_SIZE, nullptr, code.data(), code.size(), "mlir", 4};
  return CALL(PJRT_Client_Compile, .client = client, .program = &program,
              .compile_options = options.bytes().data(),
              .compile_options_size = options.bytes().size())
      .executable;
}

// Runs a program on {4, 3, 2, 1}, which it passes with a negative stride.
Integers RunReversed(PJRT_Client* client, PJRT_LoadedExecutable* executable, int id) {
  PJRT_Device* device = CALL(PJRT_Client_LookupDevice, .client = client, .id = id).device;
  const Integers values = {1, 2, 3, 4};
  const int64_t dims[] = {4};
  const int64_t strides[] = {-4};
  const auto put = CALL(PJRT_Client_BufferFromHostBuffer, .client = client, .data = &values[3],
                        .type = PJRT_Buffer_Type_S32, .dims = dims, .num_dims = 1,
                        .byte_strides = strides, .num_byte_strides = 1, .device = device);
  CALL(PJRT_Event_Destroy, .event = put.done_with_host_buffer);
  const std::shared_ptr<PJRT_Buffer> argument(
      put.buffer, [](PJRT_Buffer* buffer) { CALL(PJRT_Buffer_Destroy, .buffer = buffer); });

  PJRT_Buffer* const* arguments = &put.buffer;
  PJRT_Buffer* result = nullptr;
  PJRT_Buffer** results = &result;
  CALL(PJRT_LoadedExecutable_Execute, .executable = executable, .argument_lists = &arguments,
       .num_devices = 1, .num_args = 1, .output_lists = &results, .execute_device = device);
  CHECK(CALL(PJRT_Buffer_Device, .buffer = result).device == device);
  CHECK(!CALL(PJRT_Buffer_IsOnCpu, .buffer = result).is_on_cpu);

  Integers got(4);
  CHECK_FAILS(kInvalidArgument, "does not fit",
              CALL(PJRT_Buffer_ToHostBuffer, .src = result, .dst = got.data(), .dst_size = 15));
  PJRT_Event* read =
      CALL(PJRT_Buffer_ToHostBuffer, .src = result, .dst = got.data(), .dst_size = 16).event;
  CALL(PJRT_Buffer_Destroy, .buffer = result);
  auto* promise = new std::promise<bool>;
  std::future<bool> succeeded = promise->get_future();
  const PJRT_Event_OnReadyCallback notify = [](PJRT_Error* error, void* user_arg) {
    const std::unique_ptr<std::promise<bool>> owned(static_cast<std::promise<bool>*>(user_arg));
    owned->set_value(error == nullptr);
  };
  CALL(PJRT_Event_OnReady, .event = read, .callback = notify, .user_arg = promise);
  CALL(PJRT_Event_Destroy, .event = read);
  CHECK(succeeded.get());
  return got;
}

TEST_CASE("every entry exists and refuses a short struct") {
  using Entry = PJRT_Error* (*)(PJRT_Plugin_Initialize_Args*);
  const auto* table = reinterpret_cast<const char*>(&Api());
  for (size_t at = offsetof(PJRT_Api, PJRT_Error_GetCode); at < Api().struct_size; at += 8) {
    Entry entry = nullptr;
    std::memcpy(&entry, table + at, sizeof entry);
    CHECK(entry != nullptr);
    try {
      Call(entry, {.struct_size = 8});
      FAIL_CHECK("The entry at offset ", at, " took a short struct.");
    } catch (const Error& error) {
      CHECK(std::string_view(error.what()).find("PJRT_") != std::string_view::npos);
    }
  }
  CHECK_FAILS(kUnimplemented, "PJRT_CopyToDeviceStream_AddChunk",
              CALL(PJRT_CopyToDeviceStream_AddChunk));
}

TEST_CASE("programs run where they are assigned") {
  PJRT_Client* client = NewClient();
  const auto assigned = [](int device) {
    return ProtoWriter().Message(
        3, ProtoWriter().Bytes(9, pjrt::EncodeDeviceAssignment({.devices = {device}})));
  };
  const int compiles = PjrtHost().compiles;
  PJRT_LoadedExecutable* second = CompileFor(client, Quadruple(4), assigned(1));
  PJRT_LoadedExecutable* portable = CompileFor(client, Quadruple(4), ProtoWriter().Number(4, 1));
  CHECK(PjrtHost().compiles == compiles + 1);

  const Integers expected = {16, 12, 8, 4};
  CHECK(RunReversed(client, second, 1) == expected);
  CHECK(RunReversed(client, portable, 0) == expected);
  CHECK(RunReversed(client, portable, 1) == expected);
  CHECK_FAILS(kInvalidArgument, "compiled for tenon_fake:1", RunReversed(client, second, 0));
  CALL(PJRT_LoadedExecutable_Delete, .executable = second);
  CHECK_FAILS(kInvalidArgument, "deleted", RunReversed(client, second, 1));

  CHECK_FAILS(kInvalidArgument, "no device 2", CompileFor(client, Quadruple(4), assigned(2)));
  CHECK_FAILS(
      kInvalidArgument, "2 partitions",
      CompileFor(client, Quadruple(4), ProtoWriter().Message(3, ProtoWriter().Number(5, 2))));
  CALL(PJRT_LoadedExecutable_Destroy, .executable = second);
  CALL(PJRT_LoadedExecutable_Destroy, .executable = portable);
  CALL(PJRT_Client_Destroy, .client = client);
  CHECK(FakeLiveObjects() == 0);
}

TEST_CASE("what a client never destroys is released at exit but not by a forked child") {
  PJRT_Client* client = NewClient();
  PJRT_LoadedExecutable* executable = CompileFor(client, Quadruple(4), {});
  RunReversed(client, executable, 0);
  const int64_t dims[] = {4};
  PJRT_Buffer* buffer =
      CALL(PJRT_Client_CreateUninitializedBuffer, .client = client, .shape_dims = dims,
           .shape_num_dims = 1, .shape_element_type = PJRT_Buffer_Type_S32,
           .device = CALL(PJRT_Client_LookupDevice, .client = client).device)
          .buffer;
  const auto destroy_all = [&] {
    CALL(PJRT_Buffer_Destroy, .buffer = buffer);
    CALL(PJRT_LoadedExecutable_Destroy, .executable = executable);
    CALL(PJRT_Client_Destroy, .client = client);
  };
  RunExitHooks(ExitStage::kFinishWork);
  if (fork() == 0) {
    const int before = FakeLiveObjects();
    RunExitHooks(ExitStage::kRelease);
    destroy_all();
    _exit(FakeLiveObjects() == before ? 0 : 1);
  }
  int status = -1;
  wait(&status);
  CHECK(status == 0);
  CHECK(FakeLiveObjects() > 0);
  RunExitHooks(ExitStage::kRelease);
  CHECK(FakeLiveObjects() == 0);
  destroy_all();
}

TEST_CASE("a missing driver is named") {
  CHECK_FAILS(kUnavailable, "absent.so", NewClient(FAKE_DRIVER ".absent.so"));
  CHECK_FAILS(kUnavailable, "not a Tenon driver", NewClient("libm.so.6"));
}

TEST_CASE("damaged options are refused or read") {
  std::mt19937 random(4);
  const ProtoWriter build =
      ProtoWriter().Number(4, 1).Bytes(9, pjrt::EncodeDeviceAssignment({.devices = {300}}));
  const Bytes valid = ProtoWriter().Message(3, build).bytes();
  CHECK(pjrt::ParseCompileOptions(valid).devices[0] == 300);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    std::vector<char> bytes(valid.begin(), valid.end());
    bytes[random() % bytes.size()] = static_cast<char>(random());
    try {
      pjrt::ParseCompileOptions({bytes.data(), bytes.size()});
    } catch (const Error& error) {
      CHECK(error.code() == Code::kInvalidArgument);
      ++refused;
    }
  }
  CHECK(refused > 0);
}

}  // namespace
}  // namespace tenon::testing
