// Command lists and events. Nothing runs until the host waits, and then only what the wait needs.
#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "standin.h"

struct _ze_event_pool_handle_t {
  uint32_t capacity;
  std::set<uint32_t> taken;
};

struct _ze_event_handle_t {
  ze_event_pool_handle_t pool;
  uint32_t index;
  bool is_signalled = false;
  bool was_polled = false;
  ze_command_list_handle_t signaller = nullptr;  // the list that has yet to signal it
  int waiters = 0;                               // commands that have yet to wait for it

  [[nodiscard]] bool IsInUse() const { return signaller != nullptr || waiters > 0; }
};

struct _ze_command_list_handle_t {
  struct Entry {
    standin::Command command;
    ze_event_handle_t signal;
    std::vector<ze_event_handle_t> waits;
  };
  std::deque<Entry> pending;
};

namespace standin {
namespace {

constexpr uint32_t kInOrder = 2;  // newer than Debian's headers
// Intel's driver makes a copy of pageable memory up to these sizes on the CPU, once the list is
// idle.
constexpr size_t kMaxCpuUpload = 4 << 20;
constexpr size_t kMaxCpuDownload = 1 << 10;

std::atomic<uint64_t> blocking_copies = 0;
std::mutex mutex;  // guards all lists and events, and is held while work runs
uint64_t launches = 0;
bool is_lost = false;

ze_result_t Status() { return is_lost ? ZE_RESULT_ERROR_DEVICE_LOST : ZE_RESULT_SUCCESS; }

void Reach(ze_event_handle_t event);

// A command that fails loses the device, as a fault does on a GPU. The rest are then dropped.
void RunNext(ze_command_list_handle_t list) {
  const auto entry = std::move(list->pending.front());
  list->pending.pop_front();
  for (ze_event_handle_t event : entry.waits) {
    Reach(event);
    --event->waiters;
  }
  if (!is_lost && entry.command && entry.command() != ZE_RESULT_SUCCESS) is_lost = true;
  if (entry.signal != nullptr) {
    entry.signal->signaller = nullptr;
    entry.signal->is_signalled = !is_lost;
  }
}

void Reach(ze_event_handle_t event) {
  while (event->signaller != nullptr && !event->signaller->pending.empty()) {
    RunNext(event->signaller);
  }
  if (!event->is_signalled && !is_lost) {
    Misuse("a wait for an event that nothing will signal");
    is_lost = true;
  }
}

ze_result_t Append(ze_command_list_handle_t list, Command command, ze_event_handle_t signal,
                   std::span<ze_event_handle_t> waits) {
  const std::scoped_lock lock(mutex);
  if (signal != nullptr) {
    if (signal->is_signalled || signal->signaller != nullptr) {
      return Misuse("an event is signalled twice without a reset");
    }
    signal->signaller = list;
  }
  for (ze_event_handle_t event : waits) ++event->waiters;
  list->pending.push_back({std::move(command), signal, {waits.begin(), waits.end()}});
  while (is_lost && !list->pending.empty()) RunNext(list);
  return Status();
}

ze_result_t ListCreate(ze_context_handle_t /*context*/, ze_device_handle_t /*device*/,
                       const ze_command_queue_desc_t* desc, ze_command_list_handle_t* list) {
  if ((desc->flags & kInOrder) == 0) return Misuse("a command list is not in order");
  if (desc->ordinal != kComputeGroup) return Misuse("a command list cannot run kernels");
  *list = new _ze_command_list_handle_t;
  return ZE_RESULT_SUCCESS;
}

ze_result_t ListDestroy(ze_command_list_handle_t list) {
  const std::scoped_lock lock(mutex);
  if (!list->pending.empty()) return Misuse("a command list is destroyed while it has work");
  return Delete(list);
}

ze_result_t AppendBarrier(ze_command_list_handle_t list, ze_event_handle_t signal, uint32_t count,
                          ze_event_handle_t* waits) {
  return Append(list, nullptr, signal, {waits, count});
}

ze_result_t AppendCopy(ze_command_list_handle_t list, void* to, const void* from, size_t size,
                       ze_event_handle_t signal, uint32_t count, ze_event_handle_t* waits) {
  const bool to_device = IsDeviceAddress(to);
  const bool from_device = IsDeviceAddress(from);
  const void* const host_side = to_device ? from : to;
  const bool is_pinned = IsPinned(host_side, size);
  const auto copy = [=] {
    if (is_pinned && !IsPinned(host_side, size)) return Misuse("a copy's pinned memory was freed");
    auto* target = static_cast<char*>(to_device ? Translate(to, size) : to);
    const auto* source = static_cast<const char*>(from_device ? Translate(from, size) : from);
    if (target == nullptr || source == nullptr) {
      return Misuse("a copy runs past an allocation, or uses one that was freed");
    }
    if (target < source + size && source < target + size) return Misuse("a copy overlaps itself");
    std::memcpy(target, source, size);
    return ZE_RESULT_SUCCESS;
  };
  const ze_result_t result = Append(list, copy, signal, {waits, count});
  const bool blocks = to_device != from_device && !is_pinned &&
                      size <= (to_device ? kMaxCpuUpload : kMaxCpuDownload);
  if (result != ZE_RESULT_SUCCESS || !blocks) return result;
  ++blocking_copies;
  const std::scoped_lock lock(mutex);
  while (!list->pending.empty()) RunNext(list);
  return Status();
}

ze_result_t AppendLaunch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                         const ze_group_count_t* groups, ze_event_handle_t signal, uint32_t count,
                         ze_event_handle_t* waits) {
  Command run;
  if (const ze_result_t result = PrepareLaunch(kernel, *groups, &run)) return result;
  const uint64_t fatal_launch = Setting("STANDIN_LOSE_AT_LAUNCH", 0);
  const auto launch = [run, fatal_launch] {
    return ++launches == fatal_launch ? ZE_RESULT_ERROR_DEVICE_LOST : run();
  };
  return Append(list, launch, signal, {waits, count});
}

ze_result_t PoolCreate(ze_context_handle_t /*context*/, const ze_event_pool_desc_t* desc,
                       uint32_t /*count*/, ze_device_handle_t* /*devices*/,
                       ze_event_pool_handle_t* pool) {
  if ((desc->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE) == 0) {
    return Misuse("the host cannot see an event pool");
  }
  *pool = new _ze_event_pool_handle_t{desc->count, {}};
  return ZE_RESULT_SUCCESS;
}

ze_result_t PoolDestroy(ze_event_pool_handle_t pool) {
  const std::scoped_lock lock(mutex);
  return pool->taken.empty() ? Delete(pool) : Misuse("an event outlives its pool");
}

ze_result_t EventCreate(ze_event_pool_handle_t pool, const ze_event_desc_t* desc,
                        ze_event_handle_t* event) {
  const std::scoped_lock lock(mutex);
  if (desc->index >= pool->capacity || !pool->taken.insert(desc->index).second) {
    return Misuse("an event's place in its pool is taken or out of range");
  }
  *event = new _ze_event_handle_t{pool, desc->index};
  return ZE_RESULT_SUCCESS;
}

ze_result_t EventDestroy(ze_event_handle_t event) {
  const std::scoped_lock lock(mutex);
  if (event->IsInUse()) return Misuse("an event is destroyed while a list uses it");
  event->pool->taken.erase(event->index);
  return Delete(event);
}

ze_result_t EventReset(ze_event_handle_t event) {
  const std::scoped_lock lock(mutex);
  if (event->IsInUse()) return Misuse("an event is reset while a list uses it");
  event->is_signalled = event->was_polled = false;
  return ZE_RESULT_SUCCESS;
}

ze_result_t EventWait(ze_event_handle_t event, uint64_t /*timeout*/) {
  const std::scoped_lock lock(mutex);
  Reach(event);
  return event->is_signalled ? ZE_RESULT_SUCCESS : Status();
}

// Polling is waiting too, from the second time on.
ze_result_t EventQuery(ze_event_handle_t event) {
  const std::scoped_lock lock(mutex);
  if (std::exchange(event->was_polled, true) && event->signaller != nullptr) Reach(event);
  if (event->is_signalled) return ZE_RESULT_SUCCESS;
  return is_lost ? Status() : ZE_RESULT_NOT_READY;
}

}  // namespace
}  // namespace standin

using namespace standin;

// For tests: the copies that have waited for their list.
extern "C" [[gnu::visibility("default")]] uint64_t standinBlockingCopies() {
  return blocking_copies;
}

ze_result_t zeGetCommandListProcAddrTable(ze_api_version_t /*version*/,
                                          ze_command_list_dditable_t* table) {
  table->pfnCreateImmediate = ListCreate;
  table->pfnDestroy = ListDestroy;
  table->pfnAppendBarrier = AppendBarrier;
  table->pfnAppendMemoryCopy = AppendCopy;
  table->pfnAppendLaunchKernel = AppendLaunch;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetEventPoolProcAddrTable(ze_api_version_t /*version*/,
                                        ze_event_pool_dditable_t* table) {
  table->pfnCreate = PoolCreate;
  table->pfnDestroy = PoolDestroy;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetEventProcAddrTable(ze_api_version_t /*version*/, ze_event_dditable_t* table) {
  table->pfnCreate = EventCreate;
  table->pfnDestroy = EventDestroy;
  table->pfnHostReset = EventReset;
  table->pfnHostSynchronize = EventWait;
  table->pfnQueryStatus = EventQuery;
  return ZE_RESULT_SUCCESS;
}
