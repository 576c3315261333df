#include "pjrt/forwarding.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"

namespace tenon::pjrt {
namespace {

// The library's objects are not Tenon's, so nothing here may look inside one.
class Forwarder {
 public:
  Forwarder(const PJRT_Api& library, std::string version, Rewriter rewriter)
      : library_(library),
        version_(std::move(version)),
        rewriter_(std::move(rewriter)),
        // The library may be newer than this header, and a client may read past its table's end.
        table_((library.struct_size + 2 * sizeof(PJRT_Api)) / sizeof(void*)) {
    std::memcpy(static_cast<void*>(table_.data()), &library, library.struct_size);
  }

  PJRT_Api& table() { return *reinterpret_cast<PJRT_Api*>(table_.data()); }
  const PJRT_Api& library() const { return library_; }

  template <typename Args>
  PJRT_Error* Compile(PJRT_Error* (*compile)(Args*), Args* args) const noexcept {
    const std::optional<std::string> code = args != nullptr ? TryToRewrite(*args) : std::nullopt;
    if (!code) return compile(args);
    const PJRT_Program* const original = args->program;
    PJRT_Program rewritten = *original;
    rewritten.struct_size = PJRT_Program_STRUCT_SIZE;
    rewritten.code = const_cast<char*>(code->data());
    rewritten.code_size = code->size();
    if (code->empty()) rewritten.format_size = 0;
    args->program = &rewritten;
    PJRT_Error* const refusal = compile(args);
    args->program = original;
    if (refusal == nullptr || code->empty()) return refusal;
    PJRT_Error* const error = compile(args);
    if (error == nullptr) Report(*refusal);
    Destroy(refusal);
    return error;
  }

  template <typename Args>
  PJRT_Error* Version(PJRT_Error* (*describe)(Args*), Args* args) noexcept {
    if (PJRT_Error* const error = describe(args)) return error;
    const std::string_view theirs(args->platform_version, args->platform_version_size);
    const std::scoped_lock lock(mutex_);
    const std::string& both = *versions_.insert(Concat(version_, "\n", theirs)).first;
    args->platform_version = both.data();
    args->platform_version_size = both.size();
    return nullptr;
  }

 private:
  template <typename Args>
  std::optional<std::string> TryToRewrite(const Args& args) const {
    // Arguments that are wrong are left for the library to refuse.
    if (args.struct_size < offsetof(Args, compile_options)) return std::nullopt;
    const PJRT_Program* const program = args.program;
    if (program == nullptr || program->struct_size < PJRT_Program_STRUCT_SIZE ||
        std::string_view(program->format, program->format_size) != "mlir") {
      return std::nullopt;
    }
    try {
      return rewriter_.rewrite({program->code, program->code_size}, KindOf(FirstDevice(args)));
    } catch (const std::exception&) {
      return std::nullopt;
    }
  }

  void Report(const PJRT_Error& refusal) const {
    PJRT_Error_Message_Args read{.struct_size = sizeof(read), .error = &refusal};
    library_.PJRT_Error_Message(&read);
    try {
      rewriter_.report_refusal({read.message, read.message_size});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the compile has succeeded.
    }
  }

  void Destroy(PJRT_Error* error) const {
    PJRT_Error_Destroy_Args args{.struct_size = sizeof(args), .error = error};
    library_.PJRT_Error_Destroy(&args);
  }

  template <typename Args>
  Args Ask(PJRT_Error* (*function)(Args*), Args args) const {
    args.struct_size = sizeof(Args);
    PJRT_Error* const error = function(&args);
    if (error == nullptr) return args;
    Destroy(error);
    Fail(Code::kInternal, "The library does not describe its devices.");
  }

  PJRT_DeviceDescription* FirstDevice(const PJRT_Client_Compile_Args& args) const {
    const auto all = Ask(library_.PJRT_Client_Devices, {.client = args.client});
    if (all.num_devices == 0) Fail(Code::kInternal, "The client has no device.");
    return Ask(library_.PJRT_Device_GetDescription, {.device = all.devices[0]}).device_description;
  }

  PJRT_DeviceDescription* FirstDevice(const PJRT_Compile_Args& args) const {
    const auto all =
        Ask(library_.PJRT_TopologyDescription_GetDeviceDescriptions, {.topology = args.topology});
    if (all.num_descriptions == 0) Fail(Code::kInternal, "The topology has no device.");
    return all.descriptions[0];
  }

  std::string_view KindOf(PJRT_DeviceDescription* device) const {
    const auto kind = Ask(library_.PJRT_DeviceDescription_Kind, {.device_description = device});
    return {kind.device_kind, kind.device_kind_size};
  }

  const PJRT_Api& library_;
  std::string version_;
  Rewriter rewriter_;
  std::vector<void*> table_;
  std::mutex mutex_;
  std::set<std::string> versions_;
};

// An entry of a table is a bare function, so each forwarder needs functions of its own.
constexpr size_t kMaxForwarders = 8;
std::array<Forwarder*, kMaxForwarders> forwarders;

template <size_t kSlot>
void Intercept(PJRT_Api& table) {
#define TENON_INTERCEPT(name, method)                                          \
  table.name = [](name##_Args* args) {                                         \
    return forwarders[kSlot]->method(forwarders[kSlot]->library().name, args); \
  }
  TENON_INTERCEPT(PJRT_Client_Compile, Compile);
  TENON_INTERCEPT(PJRT_Compile, Compile);
  TENON_INTERCEPT(PJRT_Client_PlatformVersion, Version);
  TENON_INTERCEPT(PJRT_TopologyDescription_PlatformVersion, Version);
#undef TENON_INTERCEPT
}

template <size_t... kSlots>
void InterceptIn(size_t slot, PJRT_Api& table, std::index_sequence<kSlots...> /*slots*/) {
  std::array{Intercept<kSlots>...}[slot](table);
}

}  // namespace

const PJRT_Api& LoadPjrtLibrary(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) Fail(Code::kUnavailable, "The PJRT library does not load: ", dlerror());
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  const PJRT_Api* const api = get_api != nullptr ? get_api() : nullptr;
  if (api == nullptr) Fail(Code::kInvalidArgument, path, " gives no table from GetPjrtApi.");
  return *api;
}

const PJRT_Api* Forward(const PJRT_Api& library, std::string version, Rewriter rewriter) {
  const PJRT_Api_Version& theirs = library.pjrt_api_version;
  if (theirs.major_version != PJRT_API_MAJOR ||
      library.struct_size <= offsetof(PJRT_Api, PJRT_Compile)) {
    Fail(Code::kFailedPrecondition, "The library has PJRT ", theirs.major_version, ".",
         theirs.minor_version, ", to which Tenon, with ", PJRT_API_MAJOR, ".", PJRT_API_MINOR,
         ", cannot forward.");
  }
  static std::atomic<size_t> taken = 0;
  const size_t slot = taken++;
  if (slot >= kMaxForwarders) {
    Fail(Code::kResourceExhausted, "A process can have ", kMaxForwarders, " forwarding backends.");
  }
  forwarders[slot] = new Forwarder(library, std::move(version), std::move(rewriter));
  InterceptIn(slot, forwarders[slot]->table(), std::make_index_sequence<kMaxForwarders>());
  return &forwarders[slot]->table();
}

}  // namespace tenon::pjrt
