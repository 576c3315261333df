#include "onednn_descriptor.h"

#include <cstring>
#include <limits>

#include "tenon/guard.h"

namespace tenon::oneapi::onednn {
namespace {

constexpr int64_t kFormatVersion = 1;
constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
constexpr int64_t kMinRank = 3;
constexpr int64_t kMaxRank = 6;

[[noreturn]] void Malformed(const std::string& part) {
  driver::Reject("A oneDNN descriptor has a wrong " + part + ".");
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  int64_t Next(const char* part, int64_t least, int64_t most) {
    int64_t word = 0;
    if (rest_.size() < sizeof word) Malformed("length");
    std::memcpy(&word, rest_.data(), sizeof word);
    rest_.remove_prefix(sizeof word);
    if (word < least || word > most) Malformed(part);
    return word;
  }

  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

// Strides are derived and not read, so no descriptor can make elements overlap.
Tensor ReadTensor(Reader& reader) {
  const auto type = static_cast<DataType>(
      reader.Next("type", static_cast<int>(DataType::kF16), static_cast<int>(DataType::kF64)));
  const int64_t rank = reader.Next("rank", kMinRank, kMaxRank);
  Tensor tensor{type, std::vector<int64_t>(rank), std::vector<int64_t>(rank)};
  int64_t elements = 1;
  for (int64_t i = 0; i < rank; ++i) {  // innermost first
    const int64_t axis = reader.Next("axis", 0, rank - 1);
    if (tensor.extents[axis] != 0) Malformed("axis");
    tensor.extents[axis] = reader.Next("extent", 1, kLargest / elements);
    tensor.strides[axis] = elements;
    elements *= tensor.extents[axis];
  }
  return tensor;
}

}  // namespace

Descriptor ParseDescriptor(std::string_view object) {
  if (!object.starts_with(kMagic)) Malformed("start");
  Reader reader(object.substr(kMagic.size()));
  reader.Next("version", kFormatVersion, kFormatVersion);
  Descriptor descriptor{};
  descriptor.kind = static_cast<Descriptor::Kind>(reader.Next("kind", 1, 2));
  descriptor.scratch_bytes = reader.Next("scratch size", 0, std::numeric_limits<int64_t>::max());
  for (Tensor& tensor : descriptor.tensors) tensor = ReadTensor(reader);
  if (descriptor.kind == Descriptor::Kind::kConvolution) {
    for (size_t d = 0; d + 2 < descriptor.tensors[0].extents.size(); ++d) {
      descriptor.strides[d] = reader.Next("stride", 1, kLargest);
      descriptor.gaps[d] = reader.Next("dilation", 1, kLargest) - 1;
      descriptor.padding_before[d] = reader.Next("padding", 0, kLargest);
      descriptor.padding_after[d] = reader.Next("padding", 0, kLargest);
    }
  }
  const auto length = static_cast<size_t>(reader.Next("length", 1, kLargest));
  if (length != reader.rest().size()) Malformed("length");
  descriptor.symbol = reader.rest();
  return descriptor;
}

}  // namespace tenon::oneapi::onednn
