#include "metadata.h"

namespace isa {
namespace {

std::span<const u8> Take(std::span<const u8>& bytes, u64 count) {
  if (count > bytes.size()) throw Fault("its metadata is cut short");
  const auto taken = bytes.first(count);
  bytes = bytes.subspan(count);
  return taken;
}

u64 TakeNumber(std::span<const u8>& bytes, int count) {
  u64 number = 0;
  for (const u8 byte : Take(bytes, count)) number = number << 8 | byte;
  return number;
}

}  // namespace

Metadata Metadata::Parse(std::span<const u8>& bytes, int depth) {
  if (depth > 16) throw Fault("its metadata is nested too deeply");
  const u64 tag = TakeNumber(bytes, 1);
  Metadata value;
  u64 items = 0, letters = 0;
  if (tag < 0x80 || tag >= 0xe0) {
    value.number = tag;
  } else if (tag < 0xa0) {
    items = tag % 16 * (tag < 0x90 ? 2 : 1);
  } else if (tag < 0xc0) {
    letters = tag % 32;
  } else if (tag <= 0xc3) {
    value.number = tag == 0xc3 ? 1 : 0;
  } else if (tag >= 0xcc && tag <= 0xd3) {
    value.number = TakeNumber(bytes, 1 << tag % 4);
  } else if (tag >= 0xd9 && tag <= 0xdb) {
    letters = TakeNumber(bytes, 1 << (tag - 0xd9));
  } else if (tag >= 0xdc) {
    items = TakeNumber(bytes, 2 << tag % 2) * (tag >= 0xde ? 2 : 1);
  } else {
    throw Fault("its metadata has the unknown tag " + Hex(tag));
  }
  const auto text = Take(bytes, letters);
  value.text.assign(text.begin(), text.end());
  for (; items > 0; --items) value.items.push_back(Parse(bytes, depth + 1));
  return value;
}

const Metadata& Metadata::operator[](std::string_view key) const {
  static const Metadata missing;
  for (size_t at = 0; at + 1 < items.size(); at += 2) {
    if (items[at].text == key) return items[at + 1];
  }
  return missing;
}

}  // namespace isa
