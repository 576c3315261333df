// The protobuf wire format. PJRT passes a few small messages, which do not justify the library.
#ifndef TENON_PJRT_PROTOBUF_H_
#define TENON_PJRT_PROTOBUF_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace tenon::pjrt {

class ProtoWriter {
 public:
  ProtoWriter& Number(uint64_t field, int64_t value) {
    Varint(field * 8);
    Varint(static_cast<uint64_t>(value));
    return *this;
  }

  ProtoWriter& Bytes(uint64_t field, std::string_view value) {
    Varint((field * 8) + 2);
    Varint(value.size());
    bytes_ += value;
    return *this;
  }

  ProtoWriter& Message(uint64_t field, const ProtoWriter& value) {
    return Bytes(field, value.bytes_);
  }

  const std::string& bytes() const { return bytes_; }

 private:
  void Varint(uint64_t value) {
    for (; value >= 128; value /= 128) bytes_ += static_cast<char>(128 + (value % 128));
    bytes_ += static_cast<char>(value);
  }

  std::string bytes_;
};

class ProtoReader {
 public:
  explicit ProtoReader(std::string_view message) : rest_(message) {}

  // Moves to the next field. Its value is in `number` or in `bytes`; the other is empty.
  bool Next() {
    if (rest_.empty()) return false;
    const uint64_t tag = Varint();
    field_ = tag / 8;
    number_ = 0;
    bytes_ = {};
    switch (tag % 8) {
      case 0:
        number_ = static_cast<int64_t>(Varint());
        break;
      case 1:
        Take(8);
        break;
      case 2:
        bytes_ = Take(Varint());
        break;
      case 5:
        Take(4);
        break;
      default:
        Malformed();
    }
    return true;
  }

  bool done() const { return rest_.empty(); }
  uint64_t field() const { return field_; }
  int64_t number() const { return number_; }
  std::string_view bytes() const { return bytes_; }

  // Reads a bare number, as a packed list holds.
  uint64_t Varint() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(Take(1)[0]);
      value |= uint64_t{byte % 128U} << shift;
      if (byte < 128) return value;
    }
    Malformed();
  }

 private:
  [[noreturn]] static void Malformed() {
    Fail(Code::kInvalidArgument, "The options or the topology are not a valid protobuf message.");
  }

  std::string_view Take(size_t size) {
    if (size > rest_.size()) Malformed();
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
  uint64_t field_ = 0;
  int64_t number_ = 0;
  std::string_view bytes_;
};

}  // namespace tenon::pjrt

#endif  // TENON_PJRT_PROTOBUF_H_
