// The object that stands for one oneDNN primitive in an executable. onednn_descriptor.py writes it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "onednn_api.h"

namespace tenon::oneapi::onednn {

inline constexpr std::string_view kMagic = "TENONDNN";

// A dense array, with its axes in oneDNN's order.
struct Tensor {
  DataType type;
  std::vector<int64_t> extents;
  std::vector<int64_t> strides;
};

using PerAxis = std::array<int64_t, kMaxAxes>;

struct Descriptor {
  enum class Kind { kProduct = 1, kConvolution };

  Kind kind = Kind::kProduct;
  uint64_t scratch_bytes;         // that each launch brings
  std::array<Tensor, 3> tensors;  // source, weights and destination
  // For each spatial axis of a convolution. A gap is a dilation less one.
  PerAxis strides, gaps, padding_before, padding_after;
  std::string symbol;
};

// Throws INVALID_ARGUMENT. Whether the tensors fit each other is for oneDNN to check.
Descriptor ParseDescriptor(std::string_view object);

}  // namespace tenon::oneapi::onednn
