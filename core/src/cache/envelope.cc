#include "cache/envelope.h"

#include <cstdint>

#include "base/digest.h"
#include "base/error.h"

namespace tenon {
namespace {

constexpr uint32_t kEnvelopeVersion = 1;
constexpr size_t kChecksumBytes = 64;

template <typename T>
void AppendNumber(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

std::string_view TakeFront(std::string_view& rest, size_t size) {
  if (size > rest.size()) Fail(Code::kInvalidArgument, "The saved executable is cut short.");
  const std::string_view taken = rest.substr(0, size);
  rest.remove_prefix(size);
  return taken;
}

template <typename T>
T TakeNumber(std::string_view& rest) {
  T value{};
  TakeFront(rest, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace

std::string Seal(std::string_view magic, std::span<const std::string_view> fields) {
  std::string bytes(magic);
  AppendNumber(bytes, kEnvelopeVersion);
  const size_t checksum = bytes.size();
  bytes.resize(checksum + kChecksumBytes);
  for (const std::string_view field : fields) {
    AppendNumber<uint64_t>(bytes, field.size());
    bytes += field;
  }
  const std::string_view body = std::string_view(bytes).substr(checksum + kChecksumBytes);
  bytes.replace(checksum, kChecksumBytes, Digest(body));
  return bytes;
}

std::vector<std::string_view> Unseal(std::string_view magic, std::string_view bytes) {
  if (!bytes.starts_with(magic)) {
    Fail(Code::kInvalidArgument, "These bytes are not an executable that Tenon saved.");
  }
  bytes.remove_prefix(magic.size());
  if (const auto version = TakeNumber<uint32_t>(bytes); version != kEnvelopeVersion) {
    Fail(Code::kFailedPrecondition, "The executable was saved in format version ", version,
         ", but this Tenon reads version ", kEnvelopeVersion, ". Upgrade Tenon.");
  }
  const std::string_view checksum = TakeFront(bytes, kChecksumBytes);
  if (checksum != Digest(bytes)) {
    Fail(Code::kInvalidArgument, "The saved executable is damaged: its checksum is wrong.");
  }
  std::vector<std::string_view> fields;
  while (!bytes.empty()) {
    const auto size = TakeNumber<uint64_t>(bytes);
    fields.push_back(TakeFront(bytes, size));
  }
  return fields;
}

}  // namespace tenon
