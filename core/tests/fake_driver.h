// A driver that behaves like a GPU's. Work runs later, on another thread, and the host faults if it
// reads a device pointer. It aborts if work touches memory that is not allocated, if a kernel is
// given another kind of pointer than null or the device's, or if two threads use a stream at once.
// A copy waits for its stream unless its host side is pinned.
//
// Kernels work on `grid[0]` int32s:
//   add(a, b, sum)    less(a, b, byte)    fail(), which makes the next event report an error
#ifndef TENON_TESTS_FAKE_DRIVER_H_
#define TENON_TESTS_FAKE_DRIVER_H_

#include "tenon/driver.h"

inline constexpr size_t kFakeMemoryBytes = size_t{1} << 20U;

#pragma GCC visibility push(default)
extern "C" {
const TenonDriver* TenonGetDriver();
// While paused, no stream starts any work.
void FakePause(bool paused);
// While these are held, a stream stops at its next kernel, and `release` does not return.
void FakeHoldKernels(bool held);
void FakeHoldReleases(bool held);
int FakeHeldReleases();
size_t FakePinnedBytes();
// Sets the memory of devices opened later, and how much all devices may pin.
void FakeSetLimits(size_t memory_bytes, size_t pinned_bytes);
// The allocations, modules, streams, events and devices that exist. Pinned memory is not counted.
int FakeLiveObjects();
// How often memory has been asked for, and how many launches have been submitted.
int FakeAllocations();
int FakeLaunches();
// While it is lost, a device refuses all work and every wait fails.
void FakeLose(bool lost);
// Sets the flags of devices opened later. With host memory, device pointers are readable.
void FakeSetFlags(uint32_t flags);
}
#pragma GCC visibility pop

#endif  // TENON_TESTS_FAKE_DRIVER_H_
