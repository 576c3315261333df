#include "code_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "align.h"
#include "tenon/guard.h"

namespace tenon::cpu {
namespace {

constexpr size_t kRegionCodeBytes = 16 << 20;
constexpr size_t kRegionDataBytes = 4 << 20;

driver::Error SystemError(const std::string& action) {
  const int code = errno;
  return {code == ENOMEM ? TENON_RESOURCE_EXHAUSTED : TENON_INTERNAL,
          "Cannot " + action + ": " + std::generic_category().message(code)};
}

bool Protect(std::span<std::byte> pages, int protection) {
  return mprotect(pages.data(), pages.size(), protection) == 0;
}

}  // namespace

bool CodeMemory::FreeList::Fits(size_t size) const {
  return size == 0 || std::ranges::any_of(runs_, [&](auto& run) { return run.second >= size; });
}

std::span<std::byte> CodeMemory::FreeList::Take(size_t size) {
  if (size == 0) return {};
  const auto run = std::ranges::find_if(runs_, [&](auto& free) { return free.second >= size; });
  run->second -= size;
  const std::span taken(run->first + run->second, size);
  if (run->second == 0) runs_.erase(run);
  return taken;
}

void CodeMemory::FreeList::Give(std::span<std::byte> run) {
  if (run.empty()) return;
  const auto merge_with_next = [&](auto first) {
    const auto second = std::next(first);
    if (second == runs_.end() || first->first + first->second != second->first) return;
    first->second += second->second;
    runs_.erase(second);
  };
  const auto added = runs_.emplace(run.data(), run.size()).first;
  merge_with_next(added);
  if (added != runs_.begin()) merge_with_next(std::prev(added));
}

CodeMemory::Region::Region(size_t code_bytes, size_t data_bytes) {
  void* start = mmap(nullptr, code_bytes + data_bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw SystemError("map memory for code");
  mapping = {static_cast<std::byte*>(start), code_bytes + data_bytes};
  madvise(start, mapping.size(), MADV_NOHUGEPAGE);
  // Pieces of a mapping merge again only if it was written to before it was first split.
  *static_cast<volatile char*>(start) = 0;
  try {
    if (!Protect(mapping.first(code_bytes), PROT_READ | PROT_EXEC)) {
      throw SystemError("make memory executable");
    }
    code.Give(mapping.first(code_bytes));
    data.Give(mapping.last(data_bytes));
  } catch (...) {
    munmap(start, mapping.size());
    throw;
  }
}

CodeMemory::Region::~Region() { munmap(mapping.data(), mapping.size()); }

CodeMemory::Lease::Lease(CodeMemory& memory, size_t code_bytes, size_t data_bytes)
    : memory_(memory) {
  const size_t page = sysconf(_SC_PAGESIZE);
  code_bytes = RoundUp(std::max<size_t>(code_bytes, 1), page);
  data_bytes = RoundUp(data_bytes, page);
  {
    const std::scoped_lock lock(memory.mutex_);
    region_ = std::ranges::find_if(memory.regions_, [&](const Region& region) {
      return region.code.Fits(code_bytes) && region.data.Fits(data_bytes);
    });
    if (region_ == memory.regions_.end()) {
      region_ = memory.regions_.emplace(region_, std::max(code_bytes, kRegionCodeBytes),
                                        std::max(data_bytes, kRegionDataBytes));
    }
    code_ = region_->code.Take(code_bytes);
    data_ = region_->data.Take(data_bytes);
    ++region_->leases;
  }
  if (!Protect(code_, PROT_READ | PROT_WRITE)) {
    const int cause = errno;
    Return();
    errno = cause;
    throw SystemError("make memory for code writable");
  }
}

CodeMemory::Lease::~Lease() { Return(); }

void CodeMemory::Lease::Seal() {
  auto* begin = reinterpret_cast<char*>(code_.data());
  __builtin___clear_cache(begin, begin + code_.size());
  if (!Protect(code_, PROT_READ | PROT_EXEC)) throw SystemError("make memory executable");
  sealed_ = true;
}

void CodeMemory::Lease::Return() {
  if (!sealed_) Protect(code_, PROT_READ | PROT_EXEC);
  madvise(code_.data(), code_.size(), MADV_DONTNEED);
  // The next module counts on zeros, and locked pages cannot be dropped.
  if (!data_.empty() && madvise(data_.data(), data_.size(), MADV_DONTNEED) != 0) {
    std::memset(data_.data(), 0, data_.size());
  }
  const std::scoped_lock lock(memory_.mutex_);
  if (--region_->leases == 0 && memory_.regions_.size() > 1) {
    memory_.regions_.erase(region_);
    return;
  }
  try {
    region_->code.Give(code_);
    region_->data.Give(data_);
  } catch (const std::bad_alloc&) {
    return;  // only address space is lost
  }
}

}  // namespace tenon::cpu
