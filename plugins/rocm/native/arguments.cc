#include "arguments.h"

#include <cstring>

#include "tenon/guard.h"

namespace tenon::rocm {
namespace {

constexpr std::string_view kMagic = "TENONARG";

std::string_view Take(std::string_view& rest, size_t size) {
  if (size > rest.size()) driver::Reject("A kernel's argument layout is cut short.");
  const std::string_view taken = rest.substr(0, size);
  rest.remove_prefix(size);
  return taken;
}

uint32_t TakeNumber(std::string_view& rest) {
  uint32_t number = 0;
  Take(rest, sizeof(number)).copy(reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

std::string TakeText(std::string_view& rest) {
  const uint32_t size = TakeNumber(rest);
  return std::string(Take(rest, size));
}

}  // namespace

std::string ArgumentLayout::Fill(std::span<void* const> arguments) const {
  std::string filled = bytes;
  for (const auto [offset, argument] : pointers) {
    if (argument >= arguments.size()) driver::Reject("A launch has too few arguments.");
    std::memcpy(&filled[offset], static_cast<const void*>(&arguments[argument]), sizeof(void*));
  }
  return filled;
}

std::optional<WrappedKernel> Unwrap(std::string_view object) {
  if (!object.starts_with(kMagic)) return std::nullopt;
  object.remove_prefix(kMagic.size());
  WrappedKernel wrapped;
  wrapped.symbol = TakeText(object);
  wrapped.name_in_code = TakeText(object);
  wrapped.layout.bytes = TakeText(object);
  for (uint32_t left = TakeNumber(object); left > 0; --left) {
    const uint32_t offset = TakeNumber(object);
    if (offset + sizeof(void*) > wrapped.layout.bytes.size()) {
      driver::Reject("A pointer lies outside its kernel's arguments.");
    }
    wrapped.layout.pointers.push_back({.offset = offset, .argument = TakeNumber(object)});
  }
  wrapped.code = object;
  return wrapped;
}

}  // namespace tenon::rocm
