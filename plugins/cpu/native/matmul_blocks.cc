// The loops over a matmul's cache blocks and register blocks. As in BLIS, a block of the rhs stays
// in L2 while the lhs streams past it.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "matmul_kernels.h"
#include "matmul_sides.h"

namespace tenon::cpu::matmul {
namespace {

int64_t Pieces(int64_t size, int64_t piece) {
  return size <= piece ? 1 : (size + piece - 1) / piece;
}

Range Cut(int64_t start, int64_t size, int64_t end) { return {start, std::min(size, end - start)}; }

Strided From(const Strided& x, int64_t row, int64_t column) {
  if (x.address == 0) return x;
  return {x.address + row * x.row_step + column * x.column_step, x.row_step, x.column_step};
}

// A run of register blocks of one size, along M or N.
struct Run {
  int64_t start, size, count;
};

// Strips of nearly equal height all have enough accumulators to keep the multipliers busy.
std::array<Run, 2> Strips(int64_t rows, int64_t most) {
  const auto total = static_cast<uint32_t>(rows);
  const auto count = (total + static_cast<uint32_t>(most) - 1) / static_cast<uint32_t>(most);
  const int64_t height = total / count, taller = total % count;
  return {{{0, height + 1, taller}, {taller * (height + 1), height, count - taller}}};
}

void SpreadEntries(const Block& x, int64_t panel, Product& product) {
  const int64_t strips = x.rows / panel * Pieces(panel, x.register_m) +
                         (x.rows % panel + x.register_m - 1) / x.register_m;
  const int64_t trips = strips * Pieces(x.columns, x.register_n) * (x.depth / kTripSteps);
  if (trips == 0) return;
  product.entries = x.entries;
  product.rate = (std::min(x.entry_count, trips) << kFractionBits) / trips;
}

// The operand along the outer loop stays in L1, and the other streams past it.
void MultiplyPanel(const Block& x, int64_t first_row, int64_t rows, int64_t lhs,
                   const Kernels& kernels, Product& product) {
  const std::array<Run, 2> strips = Strips(rows, x.register_m);
  const int64_t whole = static_cast<uint32_t>(x.columns) / static_cast<uint32_t>(x.register_n);
  const int shift = std::countr_zero(static_cast<uint64_t>(kernels.lanes));
  for (int64_t panel = 0; panel * x.register_n < x.columns; panel += product.panels) {
    const int64_t column = panel * x.register_n;
    const int64_t last = std::min(x.register_n, x.columns - column) - 1;
    product.panels = panel < whole && x.n_outermost == 0 ? whole : 1;
    product.last_lanes = (last & (kernels.lanes - 1)) + 1;
    product.rhs.address = x.rhs.address + panel * x.panel_step;
    product.rhs.row_step = x.rhs.row_step;
    if (panel == whole && x.last_panel.address != 0) product.rhs = x.last_panel;
    for (const Run& run : strips) {
      if (run.count == 0) continue;
      product.strips = run.count;
      product.lhs.address = lhs + run.start * x.lhs.row_step;
      product.result.address = From(x.result, first_row + run.start, column).address;
      product.addend.address = From(x.addend, first_row + run.start, column).address;
      kernels.multiply[last >> shift][run.size - 1](product);
    }
  }
}

void MultiplyBlock(const Block& x, const Kernels& kernels) {
  alignas(64) std::array<std::byte, size_t{64} * kMaxRows * kMaxVectors> spill;
  Product product{.lhs = x.lhs,
                  .rhs = x.rhs,
                  .result = x.result,
                  .addend = x.addend,
                  .strips = 0,
                  .panels = 0,
                  .panel_step = x.panel_step,
                  .depth = x.depth,
                  .last_lanes = 0,
                  .rhs_prefetch = x.prefetch * x.rhs.row_step,
                  .entries = nullptr,
                  .position = 0,
                  .rate = 0,
                  .spill = spill.data()};
  const int64_t panel = x.lhs_panel > 0 ? x.lhs_panel : x.rows;
  if (x.entry_count > 0) SpreadEntries(x, panel, product);
  for (int64_t row = 0, lhs = x.lhs.address; row < x.rows; row += panel, lhs += x.lhs_panel_step) {
    MultiplyPanel(x, row, std::min(panel, x.rows - row), lhs, kernels, product);
  }
}

const Kernels& KernelsFor(int64_t element_bytes, const Types& types) {
  return element_bytes == sizeof(float) ? types.f32 : types.f64;
}

// A block of the rhs, and the rows that it multiplies before the next.
struct Step {
  int64_t batch;
  Range columns, rows, k;
};

// The first thread to come fills the kept panels. Others use scratch memory until it has finished.
class KeptPanels {
 public:
  explicit KeptPanels(const Kept& kept) {
    if (kept.cache == nullptr || kept.cache[0] == 0) return;
    const std::atomic_ref state(kept.cache[kept.state_at]);
    uint8_t found = state.load(std::memory_order_acquire);
    if (found == kEmpty && state.compare_exchange_strong(found, kFilling)) {
      claimed_ = &kept.cache[kept.state_at];
    }
    if (found != kFilling) address_ = reinterpret_cast<int64_t>(kept.cache) + kept.panels_at;
  }
  KeptPanels(const KeptPanels&) = delete;
  KeptPanels& operator=(const KeptPanels&) = delete;
  ~KeptPanels() {
    if (claimed_ != nullptr) std::atomic_ref(*claimed_).store(kFull, std::memory_order_release);
  }

  [[nodiscard]] int64_t address() const { return address_; }  // or 0
  [[nodiscard]] bool is_full() const { return address_ != 0 && claimed_ == nullptr; }

 private:
  static constexpr uint8_t kEmpty = 0, kFilling = 1, kFull = 2;

  int64_t address_ = 0;
  uint8_t* claimed_ = nullptr;
};

class Blocked {
 public:
  Blocked(const Call& call, const int64_t* starts, const Kernels& kernels)
      : call_(call),
        kept_(call.kept),
        plan_(*call.plan),
        kernels_(kernels),
        size_(plan_.element_bytes),
        lhs_(plan_, starts, kernels, plan_.lhs, plan_.m, plan_.k, call.maps.lhs),
        rhs_(plan_, starts, kernels, plan_.rhs, plan_.k, plan_.n, call.maps.rhs),
        result_(plan_, starts, kernels, plan_.result, plan_.m, plan_.n, call.maps.result) {
    block_.register_m = plan_.register_m;
    block_.register_n = plan_.register_n;
    block_.n_outermost = plan_.n_outermost;
    block_.prefetch = plan_.prefetch;
  }

  void Run() {
    for (Step step = At(0, 0, 0, 0); step.batch < plan_.batch.points;) {
      const Step next = After(step);
      PrepareRhs(step);
      for (int64_t row = step.rows.start; row < step.rows.end(); row += plan_.block_m) {
        MultiplyRows(step, next, Cut(row, plan_.block_m, step.rows.end()));
      }
      step = next;
    }
  }

 private:
  [[nodiscard]] Step At(int64_t batch, int64_t column, int64_t row, int64_t k) const {
    return {batch, Cut(column, plan_.block_n, plan_.n.points),
            Cut(row, plan_.accumulated_rows, plan_.m.points),
            Cut(k, plan_.block_k, plan_.k.points)};
  }

  [[nodiscard]] Step After(const Step& x) const {
    if (x.k.end() < plan_.k.points) return At(x.batch, x.columns.start, x.rows.start, x.k.end());
    if (x.rows.end() < plan_.m.points) return At(x.batch, x.columns.start, x.rows.end(), 0);
    if (x.columns.end() < plan_.n.points) return At(x.batch, x.columns.end(), 0, 0);
    return At(x.batch + 1, 0, 0, 0);
  }

  [[nodiscard]] Strided Scratch(int64_t at, int64_t row_elements) const {
    return {reinterpret_cast<int64_t>(call_.scratch) + at, row_elements * size_, size_};
  }

  [[nodiscard]] int64_t InWholeVectors(int64_t columns) const {
    return (columns + kernels_.lanes - 1) & -kernels_.lanes;
  }

  [[nodiscard]] int64_t InWholePanels(int64_t columns) const {
    return Pieces(columns, plan_.register_n) * plan_.register_n;
  }

  // Kept blocks lie in the order in which they are first used.
  [[nodiscard]] int64_t KeptBlock(const Step& step) const {
    const auto before = [&](int64_t column) {
      const int64_t rest = column % plan_.block_n;
      return column / plan_.block_n * InWholePanels(plan_.block_n) +
             (rest > 0 ? InWholePanels(rest) : 0);
    };
    const int64_t batch = plan_.has_one_rhs != 0 ? 0 : step.batch;
    const int64_t columns = batch * before(plan_.n.points) + before(step.columns.start);
    return kept_.address() +
           (columns * plan_.k.points + step.k.start * InWholePanels(step.columns.size)) * size_;
  }

  // Even a rhs that stays in place has its last panel packed, unless that is whole vectors.
  void PrepareRhs(const Step& step) {
    const int64_t columns = step.columns.size, width = plan_.register_n;
    const int64_t row_bytes = std::min(width, InWholeVectors(columns)) * size_;
    const bool is_kept = kept_.address() != 0;
    const Strided panels{is_kept ? KeptBlock(step) : reinterpret_cast<int64_t>(call_.panels),
                         row_bytes, size_};
    int64_t first_packed = 0;
    block_.columns = columns;
    block_.depth = step.k.size;
    block_.rhs = panels;
    block_.panel_step = step.k.size * row_bytes;
    block_.last_panel = {};
    if (plan_.packs_rhs == 0 && !is_kept) {
      block_.rhs = rhs_.InPlace(step.batch, step.k.start, step.columns.start);
      block_.panel_step = width * size_;
      if (InWholeVectors(columns) == columns) return;
      first_packed = columns < width ? 0 : columns - columns % width;
      block_.last_panel = panels;
    }
    if (is_kept
            ? kept_.is_full() || step.rows.start > 0 || (plan_.has_one_rhs != 0 && step.batch > 0)
            : call_.has_panels != 0 || (plan_.keeps_rhs != 0 && step.batch > 0)) {
      return;
    }
    Strided panel = panels;
    for (int64_t column = first_packed; column < columns; column += width) {
      rhs_.Pack(step.batch, step.k, Cut(step.columns.start + column, width, step.columns.end()),
                panel);
      panel.address += step.k.size * row_bytes;
    }
  }

  void MultiplyRows(const Step& step, const Step& next, Range rows) {
    const bool is_first = step.k.start == 0, is_last = step.k.end() == plan_.k.points;
    if (plan_.looks_ahead != 0) LookAhead(step, next, rows, is_last);
    if (plan_.is_direct != 0) {
      const Strided result = result_.InPlace(step.batch, rows.start, step.columns.start);
      Strided addend = is_first ? Strided{} : result;
      if (is_first && plan_.result.arguments > 1) {
        addend = result_.InPlace(step.batch, rows.start, step.columns.start, 1);
      }
      return MultiplyInto(step, rows, result, addend);
    }
    const int64_t width = InWholeVectors(plan_.block_n), period = plan_.flush_period;
    const int64_t above = is_first && is_last ? 0 : rows.start - step.rows.start;
    const int64_t number = is_first ? 0 : step.k.start / plan_.block_k;
    const Strided tile = From(Scratch(plan_.tile_at, width), above, 0);
    const bool is_fresh = is_first || (period > 0 && number % period == 0);
    MultiplyInto(step, rows, tile, is_fresh ? Strided{} : tile);
    if (period > 0) {
      const Strided total = From(Scratch(plan_.total_at, width), above, 0);
      if (is_last && number >= period) {
        kernels_.add(tile, total, rows.size, step.columns.size);
      } else if ((number + 1) % period == 0) {
        (number < period ? kernels_.copy : kernels_.add)(total, tile, rows.size, step.columns.size);
      }
    }
    if (is_last) result_.Unpack(step.batch, rows, step.columns, tile);
  }

  // Queues what the epilogue will touch, the next block of the lhs, and a share of the next rhs.
  void LookAhead(const Step& step, const Step& next, Range rows, bool is_last) {
    const bool has_next = next.batch < plan_.batch.points;
    const Step& coming = rows.end() < step.rows.end() ? step : next;
    const Range below =
        Cut(&coming == &step ? rows.end() : next.rows.start, plan_.block_m, coming.rows.end());
    queue_.Clear();
    if (plan_.is_direct == 0 && is_last) result_.Prefetch(step.batch, rows, step.columns, queue_);
    if (coming.batch < plan_.batch.points) {
      lhs_.Prefetch(coming.batch, below, coming.k, queue_);
      if (plan_.is_direct != 0 && plan_.block_k == plan_.k.points) {
        result_.Prefetch(coming.batch, below, coming.columns, queue_);
      }
    }
    if (has_next && plan_.keeps_rhs == 0) {
      const int64_t part = (rows.start - step.rows.start) / plan_.block_m;
      const int64_t parts = Pieces(step.rows.size, plan_.block_m);
      if (kept_.is_full()) {
        const int64_t share = InWholePanels(next.columns.size) * next.k.size * size_ / parts;
        queue_.Add(KeptBlock(next) + part * share, 0, 1, share);
      } else {
        rhs_.PrefetchShare(next.batch, next.k, next.columns, part, parts, queue_);
      }
    }
    block_.entries = queue_.entries();
    block_.entry_count = queue_.size();
  }

  void MultiplyInto(const Step& step, Range rows, const Strided& result, const Strided& addend) {
    block_.rows = rows.size;
    block_.result = result;
    block_.addend = addend;
    if (plan_.packs_lhs == 0) {
      block_.lhs = lhs_.InPlace(step.batch, rows.start, step.k.start);
      return MultiplyBlock(block_, kernels_);
    }
    const int64_t height = plan_.lhs_panel > 0 ? plan_.lhs_panel : rows.size;
    Strided panel = Scratch(plan_.lhs_at, step.k.size);
    if (plan_.lhs.is_transposed != 0) panel = {panel.address, size_, height * size_};
    block_.lhs = panel;
    block_.lhs_panel = plan_.lhs_panel;
    block_.lhs_panel_step = height * step.k.size * size_;
    for (int64_t row = rows.start; row < rows.end(); row += height) {
      lhs_.Pack(step.batch, Cut(row, height, rows.end()), step.k, panel);
      panel.address += block_.lhs_panel_step;
    }
    MultiplyBlock(block_, kernels_);
  }

  const Call& call_;
  const KeptPanels kept_;
  const Plan& plan_;
  const Kernels& kernels_;
  const int64_t size_;
  const Matrix lhs_, rhs_, result_;
  Block block_{};
  PrefetchQueue queue_;
};

}  // namespace

void MultiplyBlock(const Block& block, const Types& types) {
  MultiplyBlock(block, KernelsFor(block.result.column_step, types));
}

void Multiply(const Call& call, const int64_t* starts, const Types& types) {
  Blocked(call, starts, KernelsFor(call.plan->element_bytes, types)).Run();
}

}  // namespace tenon::cpu::matmul
