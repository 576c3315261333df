#ifndef TENON_RUNTIME_HOST_MEMORY_H_
#define TENON_RUNTIME_HOST_MEMORY_H_

#include "runtime/device.h"

namespace tenon {

// The process's own memory, as a device that holds and copies arrays but runs no program. Arrays
// that are offloaded from an accelerator live here.
Device& HostMemory();

}  // namespace tenon

#endif  // TENON_RUNTIME_HOST_MEMORY_H_
