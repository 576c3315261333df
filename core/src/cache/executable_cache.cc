#include "cache/executable_cache.h"

namespace tenon {

size_t ExecutableCache::Weight(const Executable& executable) {
  // Decoded slots and steps take a few times their encoded size, and grow together.
  constexpr size_t kPerSlot = 256;
  return sizeof(Executable) + executable.program.encoded.size() + executable.recipe.source.size() +
         (kPerSlot * executable.program.slots.size());
}

std::shared_ptr<const Executable> ExecutableCache::Find(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  newest_first_.splice(newest_first_.begin(), newest_first_, found->second);
  return *found->second;
}

void ExecutableCache::Insert(const std::shared_ptr<const Executable>& executable) {
  const size_t weight = Weight(*executable);
  const std::scoped_lock lock(mutex_);
  if (weight > capacity_ || by_key_.contains(executable->key)) return;
  while (used_ + weight > capacity_) {
    used_ -= Weight(*newest_first_.back());
    by_key_.erase(newest_first_.back()->key);
    newest_first_.pop_back();
  }
  newest_first_.push_front(executable);
  by_key_.emplace(executable->key, newest_first_.begin());
  used_ += weight;
}

}  // namespace tenon
