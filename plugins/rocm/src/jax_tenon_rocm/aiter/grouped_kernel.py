# mypy: ignore-errors
"""Fits AITER's grouped GEMM to `GroupedProduct`. Only the process that compiles imports this.

AITER wants the groups' sizes, starts at row 0, and leaves alone the rows that are in no group.
"""

import triton
import triton.language as tl

grouped_gemm = None  # `offline.py` puts AITER's function here


@triton.jit
def write_zeros(result, start, end, programs: tl.constexpr):
    span: tl.constexpr = 1024
    for first in range(start + tl.program_id(0) * span, end, programs * span):
        places = first + tl.arange(0, span)
        tl.store(result + places, 0.0, mask=places < end)


@triton.jit
def aiter_grouped_product(
    left,
    right,
    bounds,
    result,
    scratch,
    groups: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
    programs: tl.constexpr,
    settings: tl.constexpr,
    order: tl.constexpr,  # for each of AITER's parameters, its place among the operands and the settings
):
    # Programs cannot wait for each other, so each has its own copy of the sizes.
    sizes = scratch + tl.program_id(0) * groups
    for first in range(0, groups, 64):
        group = first + tl.arange(0, 64)
        exists = group < groups
        size = tl.load(bounds + group + 1, mask=exists) - tl.load(bounds + group, mask=exists)
        tl.store(sizes + group, size, mask=exists)
    tl.debug_barrier()

    start, end = tl.load(bounds).to(tl.int64), tl.load(bounds + groups).to(tl.int64)
    write_zeros(result, tl.full((), 0, tl.int64), start * columns, programs)
    write_zeros(result, end * columns, tl.full((), rows * columns, tl.int64), programs)
    operands = (
        left + start * depth,
        right,
        sizes,
        result + start * columns,
        tl.full((), rows, tl.int32),
        tl.full((), depth, tl.int32),
        tl.full((), columns, tl.int32),
        tl.full((), groups, tl.int32),
    )
    grouped_gemm(*[operands[n] if n < len(operands) else settings[n - len(operands)] for n in order])
