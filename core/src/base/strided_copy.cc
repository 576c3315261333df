#include "base/strided_copy.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace tenon {
namespace {

struct CopyAxis {
  int64_t count = 1;
  int64_t to = 0;
  int64_t from = 0;
};

// Works in tiles, so that a transposition uses whole cache lines on both sides. A `kRun` of 0
// stands for a length known only at run time.
template <size_t kRun>
void CopyPlane(CopyAxis rows, CopyAxis columns, size_t run, std::byte* to, const std::byte* from) {
  constexpr int64_t kTile = 32;
  for (int64_t top = 0; top < rows.count; top += kTile) {
    for (int64_t left = 0; left < columns.count; left += kTile) {
      const int64_t right = std::min(left + kTile, columns.count);
      for (int64_t row = top; row < std::min(top + kTile, rows.count); ++row) {
        for (int64_t column = left; column < right; ++column) {
          std::memcpy(to + (row * rows.to) + (column * columns.to),
                      from + (row * rows.from) + (column * columns.from), kRun != 0 ? kRun : run);
        }
      }
    }
  }
}

void CopyAxes(std::span<const CopyAxis> axes, size_t run, std::byte* to, const std::byte* from) {
  if (axes.size() > 2) {
    for (int64_t i = 0; i < axes[0].count; ++i) {
      CopyAxes(axes.subspan(1), run, to + (i * axes[0].to), from + (i * axes[0].from));
    }
    return;
  }
  const auto copy = run == 1   ? CopyPlane<1>
                    : run == 2 ? CopyPlane<2>
                    : run == 4 ? CopyPlane<4>
                    : run == 8 ? CopyPlane<8>
                               : CopyPlane<0>;
  copy(axes[0], axes[1], run, to, from);
}

}  // namespace

void StridedCopy(const ArrayType& type, std::byte* to, std::span<const int64_t> to_strides,
                 const std::byte* from, std::span<const int64_t> from_strides) {
  if (type.bytes() == 0) return;
  std::vector<CopyAxis> axes;
  for (size_t i = 0; i < type.dims().size(); ++i) {
    if (type.dims()[i] > 1) axes.push_back({type.dims()[i], to_strides[i], from_strides[i]});
  }
  std::ranges::sort(axes, std::greater{}, [](const CopyAxis& axis) { return std::abs(axis.to); });

  auto run = static_cast<int64_t>(type.element().bytes());
  while (!axes.empty() && axes.back().to == run && axes.back().from == run) {
    run *= axes.back().count;
    axes.pop_back();
  }
  while (axes.size() < 2) axes.insert(axes.begin(), CopyAxis{});
  // The plane is the target's innermost axis and the source's.
  const auto innermost = std::ranges::min_element(
      axes.begin(), axes.end() - 1, {}, [](const CopyAxis& axis) { return std::abs(axis.from); });
  std::iter_swap(innermost, axes.end() - 2);
  CopyAxes(axes, static_cast<size_t>(run), to, from);
}

}  // namespace tenon
