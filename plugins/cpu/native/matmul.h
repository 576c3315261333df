// A blocked matmul of real numbers on one core, with its sizes and strides given at run time.
// `compiler/targets/cpu/matmul/routine.py` writes the plan. It ships in another wheel, so a change
// to a released layout needs a routine of another name.
#pragma once

#include <cstddef>
#include <cstdint>

#include "instruction_set.h"

namespace tenon::cpu {
namespace matmul {

inline constexpr int kMaxTerms = 16;  // of a side

// Steps count bytes.
struct Strided {
  int64_t address, row_step, column_step;
};

// result = lhs * rhs + addend, for operands that are in place or already packed.
struct Block {
  Strided lhs;
  int64_t lhs_panel, lhs_panel_step;  // its rows, or 0 for no panels
  Strided rhs;                        // is read in whole vectors
  int64_t panel_step;                 // to the next `register_n` columns
  Strided last_panel;                 // at address 0 unless that lies apart
  Strided result;
  Strided addend;  // at address 0 if there is none
  int64_t rows, columns, depth;
  int64_t register_m, register_n, n_outermost;
  int64_t prefetch;        // rows of the rhs ahead
  const int64_t* entries;  // addresses to prefetch meanwhile
  int64_t entry_count;
};

// Axes that are walked together in row-major order.
struct Group {
  int64_t first, count, points;
};

// A term is an affine function of the axes: an address, a position, or an index with bounds. Its
// record is these words and then a stride for each axis.
enum TermWord : uint8_t {
  kLimit,     // of an index with bounds
  kColdSize,  // of an element, if the array is worth prefetching
  kStrides,
};

// An operand or the result. Its terms are first its arguments, and then the bounds outside which
// an operand is zero.
struct Side {
  int64_t first, arguments, bounds;
  int64_t is_transposed;  // whether its vectors lie along the rows of its matrix
};

// An elementwise function on a rectangle. Argument 0 is the address of a block in scratch memory,
// and the side's follow. `steps` lead from row to row.
using Map = void(const int64_t* arguments, const int64_t* steps, int64_t rows, int64_t columns);

// The extents of the axes follow this, and then the records of the terms.
struct Plan {
  int64_t element_bytes, axes;
  Group batch, m, n, k;
  Side lhs, rhs, result;
  int64_t block_m, block_n, block_k, register_m, register_n;
  int64_t accumulated_rows;  // of the result, while K takes several blocks
  int64_t flush_period;      // blocks of K after which their sum moves to a second tile, or 0
  int64_t packs_lhs, packs_rhs;
  int64_t keeps_rhs;    // whether it is one block, and the same for the whole batch
  int64_t has_one_rhs;  // whether it is the same for the whole batch
  int64_t lhs_panel;    // rows, or 0 for no panels
  // Whether microkernels store the result themselves. A second argument is then added to it.
  int64_t is_direct;
  int64_t n_outermost, looks_ahead, prefetch;
  int64_t lhs_at, tile_at, total_at;  // in scratch memory
};

// A side that has none is copied.
struct Maps {
  Map *lhs, *rhs, *result;
};

// Where all the panels of the rhs may be kept from run to run. There is no such memory if `cache`
// is null or starts with a zero.
struct Kept {
  uint8_t* cache;
  int64_t state_at, panels_at;
};

// Each term's value where all the axes are 0 follows this.
struct Call {
  const Plan* plan;
  Maps maps;
  std::byte* scratch;
  std::byte* panels;   // of the rhs
  int64_t has_panels;  // whether an earlier call has left the whole rhs there
  Kept kept;
};

// Of a kernel that is one matmul. There follow: for each term, the kernel's argument that it is an
// address in, or 0; for each tile, each term's offset from that and the two places of its
// `Kept`; and the plan of a tile.
struct Descriptor {
  int64_t tasks, tiles, terms;
  int64_t scratch_argument, scratch_bytes, panels_at;
  int64_t cache_argument;  // or 0
};

}  // namespace matmul

struct MatmulRoutines {
  void (*block)(const matmul::Block* block);
  void (*call)(const matmul::Call* call);
  // The descriptor is the first argument.
  void (*task)(void* const* arguments, int64_t task, int64_t worker, matmul::Map* lhs,
               matmul::Map* rhs, matmul::Map* result);
  // The same with no maps, as a prebuilt kernel.
  void (*kernel)(void* const* arguments, int64_t task, int64_t worker, const int32_t* stop);
};

MatmulRoutines MatmulRoutinesFor(const InstructionSet& instruction_set);

}  // namespace tenon::cpu
