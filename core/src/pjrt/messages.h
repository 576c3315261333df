// The XLA messages that cross the PJRT boundary.
#ifndef TENON_PJRT_MESSAGES_H_
#define TENON_PJRT_MESSAGES_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "cache/executable.h"

namespace tenon::pjrt {

// All that Tenon takes from a CompileOptionsProto. The rest tunes XLA, and its bytes differ between
// identical compiles, so it must stay out of cache keys.
struct CompileOptions {
  int64_t replicas = 1;
  int64_t partitions = 1;
  int64_t device = 0;
  bool portable = false;  // each execution names its device
};
CompileOptions ParseCompileOptions(std::string_view message);

// A DeviceAssignmentProto.
std::string EncodeDeviceAssignment(int device);

// An HloModuleProtoWithConfig with the program's signature, from which clients read layouts. Its
// body is one custom call whose configuration lists the steps, which is what `as_text()` shows.
std::string EncodeHloView(const Executable& executable);

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_MESSAGES_H_
