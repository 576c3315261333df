#include "runtime/ffi_host.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

#include "base/array_type.h"
#include "base/error.h"
#include "runtime/event.h"
#include "runtime/task_pool.h"

namespace tenon::ffi {
namespace {

struct TypeRegistry {
  std::mutex mutex;
  std::map<std::string, int64_t, std::less<>> ids;
  std::map<int64_t, void (*)(void*)> deleters;
};

// Never destroyed: other threads may run handlers while the process exits.
TypeRegistry& Types() {
  static auto* const types = new TypeRegistry;
  return *types;
}

template <auto kFunction, typename Args>
Status Service(Args* args) {
  try {
    kFunction(*args);
    return nullptr;
  } catch (const Error& error) {
    return new Error(error);
  } catch (const std::exception& error) {
    return new Error(Code::kInternal, error.what());
  }
}

Status CreateError(ErrorCreateArgs* args) {
  constexpr int32_t kLastCode = 16;
  const bool known = args->code > 0 && args->code <= kLastCode;
  return new Error(known ? static_cast<Code>(args->code) : Code::kInternal,
                   args->message != nullptr ? args->message : "");
}

void DescribeError(ErrorArgs* args) {
  args->message = args->error->what();
  if (args->header.struct_size > offsetof(ErrorArgs, code)) {
    args->code = static_cast<int32_t>(args->error->code());
  }
}

void DestroyError(ErrorArgs* args) { delete args->error; }

void RegisterHandler(Header& /*args*/) {
  Fail(Code::kUnimplemented, "Register handlers with jax.ffi.register_ffi_target.");
}

void GetStream(QueryArgs<void*>& args) {
  args.value = nullptr;
  // For a `buffer_callback`, jaxlib would read our error as an object of XLA's, and crash.
  if (args.context->calls_host) return;
  Fail(Code::kUnimplemented, "Handlers run on the host, which has no stream.");
}

void RegisterHandlerType(TypeRegisterArgs& args) {
  *args.type_id = RegisterType({args.name.data, args.name.size}, *args.type_id,
                               args.info != nullptr ? args.info->deleter : nullptr);
}

void GetUserData(UserDataArgs& args) {
  const std::span<const UserData> all = args.context->user_data;
  const auto found = std::ranges::find(all, *args.type_id, &UserData::type_id);
  if (found == all.end()) {
    Fail(Code::kNotFound, "This execution has no user data of type ", *args.type_id, ".");
  }
  args.data = found->data;
}

void SetState(StateArgs& args) {
  State& state = *args.context->state;
  if (args.context->stage != Stage::kInstantiate || state.object != nullptr) {
    Fail(Code::kFailedPrecondition, "A handler sets its state once, when it is instantiated.");
  }
  const std::scoped_lock lock(Types().mutex);
  const auto found = Types().deleters.find(*args.type_id);
  if (found == Types().deleters.end()) {
    Fail(Code::kFailedPrecondition,
         "The type of the handler's state is unknown. Register it with jax.ffi.register_ffi_type.");
  }
  state.type_id = *args.type_id;
  state.object = {args.state, [deleter = found->second](void* object) {
                    if (deleter != nullptr) deleter(object);
                  }};
}

void GetState(StateArgs& args) {
  const State& state = *args.context->state;
  if (args.stage != Stage::kInstantiate || state.object == nullptr ||
      state.type_id != *args.type_id) {
    Fail(Code::kNotFound, "The handler was not instantiated with a state of this type.");
  }
  args.state = state.object.get();
}

void AllocateScratch(AllocateArgs& args) {
  if (!std::has_single_bit(args.alignment)) {
    Fail(Code::kInvalidArgument, "The alignment ", args.alignment, " is not a power of two.");
  }
  const size_t alignment = std::max(args.alignment, kAlignment);
  if (posix_memalign(&args.data, alignment, std::max<size_t>(args.size, 1)) != 0) {
    Fail(Code::kResourceExhausted, "Cannot allocate ", args.size, " bytes of scratch memory.");
  }
}

void FreeScratch(FreeArgs& args) { std::free(args.data); }

void Schedule(ScheduleArgs& args) { TaskPool::Shared().Schedule(args.task, args.data); }
void CountThreads(QueryArgs<int64_t*>& args) { *args.value = TaskPool::Shared().size(); }

// The call that returns a future waits for it and deletes it.
void CreateFuture(FutureArgs& args) { args.future = new Event; }
void SetAvailable(FutureArgs& args) { args.future->Complete(); }
void SetFutureError(FutureArgs& args) {
  const std::unique_ptr<Error> error(args.error);
  args.future->Complete(error ? *error : Error(Code::kInternal, "The handler failed."));
}

void GetRunId(QueryArgs<int64_t>& args) { args.value = args.context->run_id; }
void GetDeviceOrdinal(QueryArgs<int32_t>& args) { args.value = args.context->device_ordinal; }
void FindExtension(FindExtensionArgs& args) { args.extension = nullptr; }

void GetCustomOptions(QueryArgs<const Attributes*>& args) {
  static constexpr Attributes kNone{{sizeof(Attributes)}, 0, nullptr, nullptr, nullptr};
  args.value = &kNone;
}

}  // namespace

const Api& HostApi() {
  static constexpr Api kApi{
      .header = {sizeof(Api)},
      .version = {{sizeof(Api::version)}, 0, 5},
      .internal_api = nullptr,
      .error_create = CreateError,
      .error_details = DescribeError,
      .error_destroy = DestroyError,
      .handler_register = Service<RegisterHandler>,
      .stream_get = Service<GetStream>,
      .type_register = Service<RegisterHandlerType>,
      .user_data_get = Service<GetUserData>,
      .state_set = Service<SetState>,
      .state_get = Service<GetState>,
      .memory_allocate = Service<AllocateScratch>,
      .memory_free = Service<FreeScratch>,
      .pool_schedule = Service<Schedule>,
      .pool_size = Service<CountThreads>,
      .future_create = Service<CreateFuture>,
      .future_set_available = Service<SetAvailable>,
      .future_set_error = Service<SetFutureError>,
      .run_id_get = Service<GetRunId>,
      .device_ordinal_get = Service<GetDeviceOrdinal>,
      .find_extension = Service<FindExtension>,
      .custom_options_get = Service<GetCustomOptions>,
  };
  return kApi;
}

int64_t RegisterType(std::string_view name, int64_t type_id, void (*deleter)(void*)) {
  TypeRegistry& types = Types();
  const std::scoped_lock lock(types.mutex);
  if (type_id == 0) {
    // Negative, to keep clear of the ids that jaxlib hands out.
    const auto fresh = -1 - static_cast<int64_t>(types.ids.size());
    type_id = types.ids.emplace(name, fresh).first->second;
  }
  types.deleters[type_id] = deleter;
  return type_id;
}

}  // namespace tenon::ffi
