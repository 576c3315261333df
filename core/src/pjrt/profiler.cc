// PJRT's profiler extension. No wheel ships its header, so its binary layout is declared here.
#include <optional>

#include "pjrt/extensions.h"
#include "pjrt/objects.h"
#include "pjrt/trace.h"

namespace tenon::pjrt {
namespace {

struct Profiler {
  std::optional<Recording> recording;
  std::string trace;
};

struct ProfilerErrorArgs {
  size_t struct_size;
  void* reserved;
  PJRT_Error* error;
};

struct ProfilerMessageArgs {
  ProfilerErrorArgs base;
  const char* message;
  size_t message_size;
};

struct ProfilerCodeArgs {
  ProfilerErrorArgs base;
  int code;
};

struct ProfilerCreateArgs {
  size_t struct_size;
  const char* options;
  size_t options_size;
  Profiler* profiler;
};

struct ProfilerArgs {
  size_t struct_size;
  Profiler* profiler;
};

struct ProfilerCollectArgs {
  size_t struct_size;
  Profiler* profiler;
  char* buffer;
  size_t buffer_size;
};

struct ProfilerApi {
  size_t struct_size;
  void* reserved;
  void (*error_destroy)(ProfilerErrorArgs*);
  void (*error_message)(ProfilerMessageArgs*);
  PJRT_Error* (*error_code)(ProfilerCodeArgs*);
  PJRT_Error* (*create)(ProfilerCreateArgs*);
  PJRT_Error* (*destroy)(ProfilerArgs*);
  PJRT_Error* (*start)(ProfilerArgs*);
  PJRT_Error* (*stop)(ProfilerArgs*);
  PJRT_Error* (*collect)(ProfilerCollectArgs*);
};

struct ProfilerExtensionTable {
  PJRT_Extension_Base base;
  const ProfilerApi* api;
  int64_t traceme_context;
};

// XLA leaves `struct_size` unset in these calls, so it cannot be checked.
template <auto kFunction, typename Args>
PJRT_Error* Unsized(Args* args) {
  try {
    kFunction(*args);
    return nullptr;
  } catch (const std::exception&) {
    return CurrentError();
  }
}

void DestroyProfilerError(ProfilerErrorArgs* args) { delete args->error; }

void ProfilerErrorMessage(ProfilerMessageArgs* args) {
  SetString(args->base.error->error.what(), args->message, args->message_size);
}

void ProfilerErrorCode(ProfilerCodeArgs& args) {
  args.code = static_cast<int>(args.base.error->error.code());
}

void CreateProfiler(ProfilerCreateArgs& args) { args.profiler = new Profiler; }
void DestroyProfiler(ProfilerArgs& args) { delete args.profiler; }
void StartProfiler(ProfilerArgs& args) { args.profiler->recording.emplace(); }

void StopProfiler(ProfilerArgs& args) {
  std::optional<Recording>& recording = args.profiler->recording;
  if (!recording) return;
  const auto runs = recording->Finish();
  args.profiler->trace = EncodeTrace(runs, recording->dropped());
  recording.reset();
}

// Some clients read the profiler's own buffer. Others ask for the size, then bring theirs.
void CollectTrace(ProfilerCollectArgs& args) {
  std::string& trace = args.profiler->trace;
  if (args.buffer == nullptr) {
    args.buffer = trace.data();
    args.buffer_size = trace.size();
  } else if (args.buffer != trace.data()) {
    args.buffer_size = trace.copy(args.buffer, args.buffer_size);
  }
}

}  // namespace

PJRT_Extension_Base* ProfilerExtension(PJRT_Extension_Base* next) {
  // Newer clients may test later entries for null without looking at the table's size.
  static constexpr std::pair<ProfilerApi, std::array<void*, 8>> kPadded{
      {
          .struct_size = sizeof(ProfilerApi),
          .reserved = nullptr,
          .error_destroy = DestroyProfilerError,
          .error_message = ProfilerErrorMessage,
          .error_code = Unsized<ProfilerErrorCode>,
          .create = Unsized<CreateProfiler>,
          .destroy = Unsized<DestroyProfiler>,
          .start = Unsized<StartProfiler>,
          .stop = Unsized<StopProfiler>,
          .collect = Unsized<CollectTrace>,
      },
      {}};
  static ProfilerExtensionTable extension{
      {sizeof(ProfilerExtensionTable), PJRT_Extension_Type_Profiler, next}, &kPadded.first, 0};
  return &extension.base;
}

}  // namespace tenon::pjrt
