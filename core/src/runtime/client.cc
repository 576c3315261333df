#include "runtime/client.h"

#include <utility>

#include "base/digest.h"
#include "base/error.h"

namespace tenon {
namespace {

constexpr size_t kCacheBytes = size_t{256} << 20U;

}  // namespace

Client::Client(std::string backend, const TenonDriver& driver, int wanted_devices, Host& host)
    : backend_(std::move(backend)), host_(host), cache_(kCacheBytes) {
  const int count = CountDevices(driver, wanted_devices);
  if (count <= 0) Fail(Code::kUnavailable, "The ", backend_, " driver found no device.");
  for (int i = 0; i < count; ++i) devices_.push_back(std::make_unique<Device>(driver, i));
}

std::shared_ptr<const Executable> Client::Compile(std::string_view code, std::string_view target) {
  // The key is all that the compiler is given.
  std::string key = Digest(Concat(Digest(code), Digest(target), backend_));
  if (auto cached = cache_.Find(key)) return cached;
  // Threads that miss together each compile. Waiting for another could deadlock with the GIL.
  auto executable =
      std::make_shared<const Executable>(std::move(key), host_.Compile(backend_, code, target));
  cache_.Insert(executable);
  return executable;
}

}  // namespace tenon
