#include "runtime/pack_caches.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/error.h"

namespace tenon {
namespace {

std::atomic<size_t> total_bytes = 0;

}  // namespace

std::shared_ptr<Storage> PackCaches::Find(const void* owner, const PackCache& cache,
                                          std::span<const uint64_t> versions) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[owner][&cache];
  entry.last_used = epoch_;
  const bool is_exposed = std::ranges::find(versions, Storage::kExposed) != versions.end();
  if (is_exposed || !std::ranges::equal(versions, entry.versions)) {
    entry.versions.assign(versions.begin(), versions.end());
    entry.returns = 0;
    entry.memory.reset();
  } else if (entry.returns < kRunsToWait) {
    ++entry.returns;
  }
  if (entry.memory == nullptr && (cache.is_repeated || entry.returns == kRunsToWait)) {
    entry.memory = Allocate(cache.bytes);
  }
  return entry.memory;
}

std::shared_ptr<Storage> PackCaches::Allocate(size_t size) const {
  const size_t limit = std::min(kMaxBytes, device_->info().memory_bytes / kMemoryShare);
  if (size > limit) return nullptr;
  std::unique_ptr<Storage> memory;
  if (total_bytes.fetch_add(size) + size <= limit) {
    // The kernels do without, if there is no room.
    OutcomeOf([&] { memory = std::make_unique<Storage>(device_, size); });
  }
  if (memory == nullptr) {
    total_bytes -= size;
    return nullptr;
  }
  std::memset(memory->data(), 0, PackCache::kHeaderBytes);
  memory->data()[0] = std::byte{1};
  return {memory.release(), [](const Storage* freed) {
            total_bytes -= freed->size();
            delete freed;
          }};
}

void PackCaches::Forget(const void* owner) {
  const std::scoped_lock lock(mutex_);
  entries_.erase(owner);
}

void PackCaches::Trim(uint64_t epoch, uint64_t keep_from) {
  const std::scoped_lock lock(mutex_);
  epoch_ = epoch;
  for (auto& [owner, entries] : entries_) {
    std::erase_if(entries, [&](const auto& pair) { return pair.second.last_used < keep_from; });
  }
}

void PackCaches::Clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace tenon
