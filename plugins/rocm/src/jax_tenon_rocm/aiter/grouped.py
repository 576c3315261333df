"""Claims grouped products for AITER's Triton kernel, which a child process compiles."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator

from jax_tenon import TenonError
from jax_tenon.codegen import Declined, GroupedProduct, LibraryKernel
from jax_tenon.tuning import Worker, choose
from jax_tenon_rocm import code_object
from jax_tenon_rocm.aiter.installation import Installation, find_triton
from jax_tenon_rocm.aiter.offline import POINTERS, Plan, compile_grouped
from jax_tenon_rocm.arguments import with_arguments
from jax_tenon_rocm.chips import WAVE, Chip

_TILE_SIDES = (128, 64)  # AITER's own choice, 256, spills
_MAX_WAVES = 4
_TILE_DEPTH = 64
_MIN_SIDE = 32
_MAX_SIDE = 1 << 24  # a step through the right factor has 32 bits, and so has the count of tiles
_MAX_TILES = 1 << 30
_HIDDEN_POINTERS = 2  # Triton's own scratch memory, which this kernel does not use


def claim_grouped(
    product: GroupedProduct, installation: Installation, chip: Chip
) -> LibraryKernel | Declined:
    if obstacle := _obstacle(product):
        return Declined(obstacle)
    source = installation.grouped_source
    if source is None:
        return Declined("this AITER has no grouped GEMM that Tenon knows")
    if find_triton() is None:
        return Declined("its grouped GEMM needs Triton: pip install 'jax-tenon-rocm[triton]'")
    with Worker() as triton:
        for plan in _plans(product, chip):
            try:
                compiled = triton.call(compile_grouped, installation.package, source, product, plan, chip)
            except TenonError as error:
                return Declined(f"Triton's process failed: {error}", temporary=True)
            if isinstance(compiled, Declined):
                return compiled
            answer = _launch(*compiled, product, plan, chip)
            if isinstance(answer, LibraryKernel):
                break
    return answer


def _obstacle(product: GroupedProduct) -> str | None:
    if product.left_type != product.right_type or product.left_type not in ("float16", "bfloat16"):
        return "the factors are not both float16 or both bfloat16"
    if product.result_type not in ("float16", "bfloat16", "float32"):
        return f"the result is {product.result_type}"
    if (
        max(product.rows, product.columns, product.depth) > _MAX_SIDE
        or _max_tiles(product, _MIN_SIDE, _MIN_SIDE) > _MAX_TILES
    ):
        return "it is too large for 32-bit counters"
    return None


def _plans(product: GroupedProduct, chip: Chip) -> Iterator[Plan]:
    """Each is for when the one before does not fit the chip."""

    def side(extent: int, longest: int) -> int:
        return min(longest, max(_MIN_SIDE, 1 << (extent - 1).bit_length()))

    first = choose("longest side", _TILE_SIDES[0], _TILE_SIDES)
    for longest in _TILE_SIDES[_TILE_SIDES.index(first) :]:
        rows = side(math.ceil(product.rows / product.groups), longest)
        columns = side(product.columns, longest)
        waves = min(_MAX_WAVES, rows * columns // _MIN_SIDE**2)
        programs = min(chip.units, _max_tiles(product, rows, columns))
        yield Plan(rows, columns, side(product.depth, _TILE_DEPTH), waves, programs)


def _max_tiles(product: GroupedProduct, rows: int, columns: int) -> int:
    return (product.rows // rows + product.groups) * math.ceil(product.columns / columns)


def _launch(
    code: bytes, shared_bytes: int, product: GroupedProduct, plan: Plan, chip: Chip
) -> LibraryKernel | Declined:
    ((name, facts),) = code_object.kernels(code).items()
    if misfit := facts.misfit(chip, shared_bytes):
        return Declined(misfit)
    if facts.argument_bytes != 8 * (len(POINTERS) + _HIDDEN_POINTERS):
        return Declined("this Triton passes other arguments than the one that Tenon knows")
    symbol = f"aiter_gmm_{hashlib.sha256(code).hexdigest()[:12]}"
    template, pointers = bytes(facts.argument_bytes), {8 * n: n for n in range(len(POINTERS))}
    return LibraryKernel(
        with_arguments(code, kernel=name, symbol=symbol, template=template, pointers=pointers),
        symbol,
        grid=(plan.programs, 1, 1),
        block=(plan.waves * WAVE, 1, 1),
        shared_bytes=shared_bytes,
        scratch_bytes=4 * product.groups * plan.programs,
        reason=f"its Triton kernel, with {plan.tile_rows}x{plan.tile_columns}x{plan.tile_depth} tiles",
    )
