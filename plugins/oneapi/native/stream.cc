#include "stream.h"

#include <exception>

namespace tenon::oneapi {

Stream::Stream(Device& device) : device_(device) {
  const ze::QueueDesc desc{.ordinal = device.gpu().compute_queue_group,
                           .flags = ze::kQueueInOrder,
                           .mode = ze::kQueueAsynchronous};
  list_ = ze::Create<ze::CommandList>(ze::Api().CommandListCreateImmediate, device.context(),
                                      device.handle(), &desc);
}

// A list must be idle when it is destroyed.
Stream::~Stream() {
  try {
    Record()->Wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost device runs nothing.
  }
}

void Stream::Copy(void* to, const void* from, size_t size) {
  if (size == 0 || to == from) return;
  ze::Api().CommandListAppendMemoryCopy(list(), to, from, size, nullptr, 0, nullptr);
}

}  // namespace tenon::oneapi
