#include "base/array_type.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace tenon {
namespace {

constexpr auto kElementTypes = std::to_array<ElementType>({
    {"bool", 8, 1, 1},
    {"int8", 8, 2, 2},
    {"int16", 16, 3, 3},
    {"int32", 32, 4, 4},
    {"int64", 64, 5, 5},
    {"uint8", 8, 6, 6},
    {"uint16", 16, 7, 7},
    {"uint32", 32, 8, 8},
    {"uint64", 64, 9, 9},
    {"float16", 16, 10, 10},
    {"float32", 32, 11, 11},
    {"float64", 64, 12, 12},
    {"bfloat16", 16, 13, 16},
    {"complex64", 64, 14, 15},
    {"complex128", 128, 15, 18},
    {"float8_e5m2", 8, 16, 19},
    {"float8_e4m3fn", 8, 17, 20},
    {"float8_e4m3b11fnuz", 8, 18, 23},
    {"float8_e5m2fnuz", 8, 19, 24},
    {"float8_e4m3fnuz", 8, 20, 25},
    {"int4", 4, 21, 21},
    {"uint4", 4, 22, 22},
    {"token", 0, 23, 17},
    {"int2", 2, 24, 26},
    {"uint2", 2, 25, 27},
    {"float8_e4m3", 8, 26, 28},
    {"float8_e3m4", 8, 27, 29},
    {"float8_e8m0fnu", 8, 28, 33},
    {"float4_e2m1fn", 4, 29, 32},
    {"int1", 1, 30, 30},
    {"uint1", 1, 31, 31},
    {"float6_e2m3fn", 6, 32, 36},
    {"float6_e3m2fn", 6, 33, 35},
});

template <typename Key>
const ElementType& FindElementType(Key ElementType::* field, Key key) {
  for (const ElementType& type : kElementTypes) {
    if (type.*field == key) return type;
  }
  Fail(Code::kUnimplemented, "Tenon has no element type ", key, ".");
}

}  // namespace

std::string Listed(std::span<const int64_t> numbers) {
  std::string text;
  for (const int64_t number : numbers) Append(text, text.empty() ? "" : ",", number);
  return text;
}

const ElementType& ElementType::Named(std::string_view name) {
  return FindElementType(&ElementType::name, name);
}
const ElementType& ElementType::FromPjrt(int code) {
  return FindElementType(&ElementType::pjrt_code, code);
}
const ElementType& ElementType::FromXla(int code) {
  return FindElementType(&ElementType::xla_code, code);
}

ArrayType::ArrayType(const ElementType& element, std::span<const int64_t> dims,
                     std::span<const int64_t> minor_to_major)
    : element_(&element), dims_(dims.begin(), dims.end()), bytes_(element.bytes()) {
  if (std::ranges::any_of(dims, [](int64_t dim) { return dim < 0; })) {
    Fail(Code::kInvalidArgument, ToString(), " has a negative dimension.");
  }
  if (std::ranges::find(dims, 0) != dims.end()) bytes_ = 0;
  for (const int64_t dim : dims) {
    if (__builtin_mul_overflow(bytes_, static_cast<size_t>(dim), &bytes_) || bytes_ > kMaxBytes) {
      Fail(Code::kResourceExhausted, ToString(), " is too large for any memory.");
    }
  }
  if (minor_to_major.empty()) return;
  Strides(minor_to_major);  // which checks it
  if (std::ranges::is_sorted(minor_to_major, std::greater())) return;
  order_.assign(minor_to_major.rbegin(), minor_to_major.rend());
  logical_ = dims_;
  dims_ = InMemoryOrder(logical_);
}

std::vector<int64_t> ArrayType::MinorToMajor() const {
  std::vector<int64_t> axes(order_.rbegin(), order_.rend());
  if (!order_.empty()) return axes;
  for (int64_t axis = std::ssize(dims_); axis-- > 0;) axes.push_back(axis);
  return axes;
}

std::vector<int64_t> ArrayType::InMemoryOrder(std::span<const int64_t> logical) const {
  if (order_.empty() || logical.size() != order_.size()) return {logical.begin(), logical.end()};
  std::vector<int64_t> moved;
  moved.reserve(order_.size());
  for (const int64_t axis : order_) moved.push_back(logical[static_cast<size_t>(axis)]);
  return moved;
}

std::vector<int64_t> ArrayType::Strides(std::span<const int64_t> minor_to_major) const {
  const size_t rank = dims_.size();
  std::vector<int64_t> strides(rank, -1);
  if (!minor_to_major.empty() && minor_to_major.size() != rank) {
    Fail(Code::kInvalidArgument, "The layout does not have the rank of ", ToString(), ".");
  }
  auto stride = static_cast<int64_t>(bytes_ == 0 ? 0 : element_->bytes());
  for (size_t i = 0; i < rank; ++i) {
    const size_t axis =
        minor_to_major.empty() ? rank - 1 - i : static_cast<size_t>(minor_to_major[i]);
    if (axis >= rank || strides[axis] != -1) {
      Fail(Code::kInvalidArgument, "The layout of ", ToString(), " is not a permutation.");
    }
    strides[axis] = stride;
    stride *= dims_[axis];
  }
  return strides;
}

bool ArrayType::IsRowMajor(std::span<const int64_t> strides) const {
  if (strides.empty() || bytes_ == 0) return true;
  if (strides.size() != dims_.size()) {
    Fail(Code::kInvalidArgument, "Got ", strides.size(), " strides for ", ToString(), ".");
  }
  auto expected = static_cast<int64_t>(element_->bytes());
  for (size_t axis = dims_.size(); axis-- > 0;) {
    if (dims_[axis] != 1 && strides[axis] != expected) return false;
    expected *= dims_[axis];
  }
  return true;
}

std::string ArrayType::ToString() const {
  const std::string text = Concat(element_->name, "[", Listed(logical_dims()), "]");
  return order_.empty() ? text : Concat(text, "{", Listed(MinorToMajor()), "}");
}

}  // namespace tenon
