#ifndef TENON_BASE_ARRAY_TYPE_H_
#define TENON_BASE_ARRAY_TYPE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tenon {

// What devices align memory to, and what the planner aligns temporaries to.
inline constexpr size_t kAlignment = 64;
// Far above any machine's memory, and low enough that sizes add and round without overflow.
inline constexpr size_t kMaxBytes = size_t{1} << 60U;

constexpr size_t AlignUp(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

// With commas, as HLO writes shapes and layouts.
std::string Listed(std::span<const int64_t> numbers);

// There is one object for each type, so types compare by address.
struct ElementType {
  std::string_view name;  // NumPy's or ml_dtypes'
  int bits;
  int pjrt_code;
  int xla_code;  // in HLO and the FFI

  size_t bytes() const { return (static_cast<size_t>(bits) + 7) / 8; }
  bool is_token() const { return bits == 0; }
  bool is_sub_byte() const { return bits > 0 && bits < 8; }

  static const ElementType& Named(std::string_view name);
  static const ElementType& FromPjrt(int code);
  static const ElementType& FromXla(int code);
};

// A dense row-major array, which clients may see with its axes in another order. An element
// narrower than a byte takes the low bits of one.
class ArrayType {
 public:
  // Throws if a dimension is negative or the size overflows. `dims` are those that clients see, and
  // `minor_to_major` says how they lie. It is empty for row-major.
  ArrayType(const ElementType& element, std::span<const int64_t> dims,
            std::span<const int64_t> minor_to_major = {});

  const ElementType& element() const { return *element_; }
  // As they lie in memory.
  const std::vector<int64_t>& dims() const { return dims_; }
  const std::vector<int64_t>& logical_dims() const { return order_.empty() ? dims_ : logical_; }
  std::vector<int64_t> MinorToMajor() const;
  // Puts what a client gives for each axis in the order of `dims`. Nothing stays nothing.
  std::vector<int64_t> InMemoryOrder(std::span<const int64_t> logical) const;
  size_t bytes() const { return bytes_; }

  // In bytes, for dimensions stored from `minor_to_major[0]` outwards, or else row-major.
  std::vector<int64_t> Strides(std::span<const int64_t> minor_to_major = {}) const;
  // Whether memory with these strides is already row-major.
  bool IsRowMajor(std::span<const int64_t> strides) const;
  std::string ToString() const;

  bool operator==(const ArrayType&) const = default;

 private:
  const ElementType* element_;
  std::vector<int64_t> dims_;
  std::vector<int64_t> order_, logical_;  // major to minor. Both are empty for row-major
  size_t bytes_;
};

}  // namespace tenon

#endif  // TENON_BASE_ARRAY_TYPE_H_
