#include "runtime/staging.h"

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/host_copies.h"

namespace tenon {
namespace {

struct alignas(kAlignment) HostLine {
  std::array<std::byte, kAlignment> bytes;
};

}  // namespace

void WithHostCopies(const CustomCall& call, Stream& stream, std::span<void* const> addresses,
                    const std::function<void(std::span<void* const>)>& use) {
  const auto first_use = [&](size_t i) {
    return static_cast<size_t>(std::ranges::find(addresses, addresses[i]) - addresses.begin());
  };
  std::vector<size_t> sizes(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    sizes[first_use(i)] = std::max(sizes[first_use(i)], BufferType(call, i).bytes());
  }
  std::vector<std::vector<HostLine>> memory;
  std::vector<void*> copies(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    copies[i] = first_use(i) < i ? copies[first_use(i)]
                                 : memory.emplace_back((sizes[i] / kAlignment) + 1).data();
  }
  HostCopies transfers(stream);
  for (size_t i = 0; i < call.operands.size(); ++i) {
    transfers.ToHost(copies[i], addresses[i], sizes[i]);
  }
  transfers.Wait();
  use(copies);
  for (size_t i = call.operands.size(); i < addresses.size(); ++i) {
    transfers.ToDevice(addresses[i], copies[i], BufferType(call, i).bytes());
  }
  transfers.Wait();
}

}  // namespace tenon
