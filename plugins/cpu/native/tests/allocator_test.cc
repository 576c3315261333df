#include "allocator.h"

#include <doctest/doctest.h>
#include <algorithm>
#include <random>
#include <set>
#include <span>

#include "align.h"
#include "fails_with.h"

namespace tenon::cpu {
namespace {

constexpr size_t kMebibyte = 1 << 20;

TEST_CASE("live blocks are aligned and keep their contents") {
  Allocator allocator(256 * kMebibyte);
  std::mt19937 random(1);
  std::vector<std::span<uint8_t>> blocks(24);
  for (int step = 0; step < 2000; ++step) {
    const auto slot = static_cast<uint8_t>(random() % blocks.size());
    CHECK(std::ranges::all_of(blocks[slot], [&](uint8_t byte) { return byte == slot; }));
    allocator.Release(blocks[slot].data());
    CHECK(allocator.idle_bytes() <= 32 * kMebibyte);
    // Sizes just under a power of two meet every threshold.
    const size_t power = size_t{1} << (random() % 23);
    const size_t size = power - random() % std::min<size_t>(power + 1, 300);
    blocks[slot] = {static_cast<uint8_t*>(allocator.Allocate(size)), size};
    CHECK(blocks[slot].data() != nullptr);
    CHECK(Address(blocks[slot].data()) % 64 == 0);
    std::ranges::fill(blocks[slot], slot);
  }
  for (const auto block : blocks) allocator.Release(block.data());
}

TEST_CASE("large blocks are reused at staggered offsets") {
  Allocator allocator(256 * kMebibyte);
  std::set<uintptr_t> huge_pages;
  std::set<uintptr_t> offsets;
  for (int i = 0; i < 8; ++i) {
    void* memory = allocator.Allocate(4 * kMebibyte);
    CHECK(allocator.idle_bytes() == 0);
    huge_pages.insert(Address(memory) / (2 * kMebibyte));
    offsets.insert(Address(memory) % 4096);
    allocator.Release(memory);
    CHECK(allocator.idle_bytes() >= 4 * kMebibyte);
  }
  CHECK(huge_pages.size() == 1);
  CHECK(offsets.size() == 8);
}

TEST_CASE("trim frees only blocks of earlier epochs") {
  Allocator allocator(256 * kMebibyte);
  allocator.Release(allocator.Allocate(8 * kMebibyte));
  allocator.Release(allocator.Allocate(kMebibyte));
  allocator.Trim(1, 0);
  CHECK(allocator.idle_bytes() >= 9 * kMebibyte);
  allocator.Release(allocator.Allocate(kMebibyte));
  allocator.Trim(2, 1);
  CHECK(allocator.idle_bytes() >= kMebibyte);
  CHECK(allocator.idle_bytes() < 2 * kMebibyte);
  allocator.Trim(3, 2);
  CHECK(allocator.idle_bytes() == 0);
}

TEST_CASE("memory is not overpromised") {
  Allocator allocator(100 * kMebibyte);
  const auto exhausts = [&](size_t size) {
    return FailsWith(TENON_RESOURCE_EXHAUSTED, "Out of memory", [&] { allocator.Allocate(size); });
  };
  CHECK(exhausts(101 * kMebibyte));
  CHECK(exhausts(SIZE_MAX));
  void* most = allocator.Allocate(60 * kMebibyte);
  CHECK(exhausts(60 * kMebibyte));
  allocator.Release(most);
  allocator.Release(allocator.Allocate(90 * kMebibyte));
}

}  // namespace
}  // namespace tenon::cpu
