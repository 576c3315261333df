// The XLA messages that cross the PJRT boundary.
#ifndef TENON_PJRT_MESSAGES_H_
#define TENON_PJRT_MESSAGES_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cache/executable.h"

namespace tenon::pjrt {

// All that Tenon takes from a CompileOptionsProto. The rest tunes XLA, and its bytes differ between
// identical compiles, so it must stay out of cache keys.
struct CompileOptions {
  int64_t replicas = 1;
  int64_t partitions = 1;
  std::vector<int64_t> devices{0};  // ids, by rank
  bool portable = false;            // each execution names its device
  // The option `tenon_callback_table`. It means nothing to another process, so it is never saved.
  int64_t callback_table = 0;
};
CompileOptions ParseCompileOptions(std::string_view message);
std::string EncodeCompileOptions(const CompileOptions& options);

inline constexpr int64_t kMaxDevices = 1 << 16;

// Enough about some devices to compile for them. There is at least one.
struct Topology {
  struct Device {
    std::string kind;
    std::string target;
    int process = 0;
    bool operator==(const Device&) const = default;
  };

  std::string backend;
  std::string platform_name;
  std::vector<Device> devices;
  bool operator==(const Topology&) const = default;
};
// A PjRtTopologyDescriptionProto.
std::string EncodeTopology(const Topology& topology);
Topology ParseTopology(std::string_view message);

// A DeviceAssignmentProto.
std::string EncodeDeviceAssignment(const CompileOptions& options);

// An HloModuleProtoWithConfig with the program's signature, from which clients read layouts. Its
// body is one custom call whose configuration lists the steps, which is what `as_text()` shows.
std::string EncodeHloView(const Executable& executable);

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_MESSAGES_H_
