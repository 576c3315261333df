#ifndef TENON_PJRT_TRACE_H_
#define TENON_PJRT_TRACE_H_

#include <memory>
#include <span>
#include <string>

#include "runtime/recorder.h"

namespace tenon::pjrt {

// An XSpace message with a plane for each device and a line for each thread. A step's event has
// the name of its op, and lies inside the event of its run.
std::string EncodeTrace(std::span<const std::shared_ptr<const RunRecord>> runs,
                        size_t dropped_runs);

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_TRACE_H_
