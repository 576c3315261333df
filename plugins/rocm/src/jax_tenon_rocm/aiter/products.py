"""What AITER's assembled bf16 and FP4 GEMMs can compute safely, and how they want their operands.

The depth is never split between groups. That adds with atomics, in no fixed order, to a result that
must be zeroed first, and the FP4 kernels would round every partial sum to bfloat16.
"""

from __future__ import annotations

from dataclasses import replace

from jax_tenon.codegen import Arrangement, Declined, LibraryKernel, MatrixProduct, ScaledProduct
from jax_tenon_rocm.aiter.assembly import Family, Pointer, Slots, assembled_kernel
from jax_tenon_rocm.aiter.installation import Installation
from jax_tenon_rocm.aiter.kernel_list import KernelList
from jax_tenon_rocm.chips import Chip

_MAX_BYTES = 1 << 31  # of one array, with the rows that its last tile overhangs
_MAX_TILE_ROWS = 256

_BF16_STEP = 64
# Three steps are fetched before the loop, whatever the depth, and shorten the arrays' bounds.
_BF16_MIN_DEPTH = 4 * _BF16_STEP
# A factor is worth copying only if several tiles will read it.
_MIN_USES_OF_A_COPY = 128

_FP4_STEP = 256
_FP4_BAND = 32  # rows whose scales are interleaved

# `pf` is the prefetch distance. AITER never launches a bf16 kernel that is marked `splitK` unsplit.
BF16_KERNELS = KernelList(
    "bf16gemm", "bf16gemm_fp32bf16", {"tn": (1,), "pf": (0, 3), "subk": (0, _BF16_STEP), "bias": (0, 1)}
)
FP4_KERNELS = KernelList("f4gemm", "f4gemm_bf16_per1x32Fp4", {"bpreshuffle": (1,), "splitk": (0, 1)})
_RESULT_BYTES = {"bfloat16": 2, "float32": 4}


def claim_bf16(product: MatrixProduct, installation: Installation, chip: Chip) -> LibraryKernel | Declined:
    if obstacle := _bf16_obstacle(product):
        return Declined(obstacle)
    rows, columns, depth = product.rows, product.columns, product.depth
    # Its strides count bytes.
    result_stride = _RESULT_BYTES[product.result_type] * columns
    slots = _slots(rows, columns, depth, result=2, result_stride=result_stride, factor_stride=2 * depth)
    slots["splitk"] = 1
    # One group, since the 256x256 kernel that takes only the first of these gives wrong results.
    is_bf16 = product.result_type == "bfloat16"
    output: Slots = {"is_out_b16": int(is_bf16), "Bias": Pointer(None), "add_bias": 0}
    semaphore: Slots = {"ptr_semaphore": Pointer(None)}
    if is_bf16:
        family = Family(BF16_KERNELS, {**slots, **output}, (semaphore,), check_rounding=True)
    else:
        family = Family(BF16_KERNELS, slots, (output, semaphore))
    kernel = assembled_kernel(family, installation.binaries, rows, columns, chip)
    if isinstance(kernel, Declined):
        return kernel
    left = _transposed(depth, rows) if product.left_transposed else None
    right = None if product.right_transposed else _transposed(depth, columns)
    return replace(kernel, arrangements=(left, right))


def claim_fp4(product: ScaledProduct, installation: Installation, chip: Chip) -> LibraryKernel | Declined:
    rows, columns, depth = product.rows, product.columns, -(-product.depth // _FP4_STEP) * _FP4_STEP
    if obstacle := _fp4_obstacle(product, depth):
        return Declined(obstacle)
    # Its strides count elements.
    slots = _slots(rows, columns, depth, result=4, result_stride=columns, factor_stride=depth)
    slots |= {
        "ScaleA": Pointer(2),
        "ScaleB": Pointer(3),
        "strideScaleA0": depth // 32,
        "strideScaleA1": 0,
        "strideScaleB0": depth // 32,
        "strideScaleB1": 0,
        "log2_k_split": 0,
    }
    family = Family(FP4_KERNELS, slots)
    kernel = assembled_kernel(family, installation.binaries, rows, columns, chip)
    if isinstance(kernel, Declined):
        return kernel
    left = None if depth == product.depth else Arrangement((1, rows, depth // 2), (rows * depth // 2,), (0,))
    # Sixteen rows take turns, with 16 bytes each: one load of a wave is then one operand of an MFMA.
    right = Arrangement((1, columns, depth // 2), (columns // 16, 16, depth // 32, 16), (0, 2, 1, 3))
    return replace(kernel, arrangements=(left, right, _scales(rows, depth), _scales(columns, depth)))


def _bf16_obstacle(product: MatrixProduct) -> str | None:
    if (product.left_type, product.right_type) != ("bfloat16", "bfloat16"):
        return "the factors are not both bfloat16"
    if product.result_type not in _RESULT_BYTES:
        return f"its kernels write float32 or bfloat16, not {product.result_type}"
    if product.batch > 1:
        return "its kernels take no batch"
    if product.depth % _BF16_STEP or product.depth < _BF16_MIN_DEPTH:
        return f"the depth is not a multiple of {_BF16_STEP}, from {_BF16_MIN_DEPTH} up"
    if product.left_transposed and product.columns < _MIN_USES_OF_A_COPY:
        return "there are too few columns to pay for transposing the left factor"
    if not product.right_transposed and product.rows < _MIN_USES_OF_A_COPY:
        return "there are too few rows to pay for transposing the right factor"
    return _too_large(
        product.rows, product.columns, 2 * product.depth, _RESULT_BYTES[product.result_type] * product.columns
    )


def _fp4_obstacle(product: ScaledProduct, padded_depth: int) -> str | None:
    if product.result_type != "bfloat16":
        return f"its kernels write bfloat16, not {product.result_type}"
    if product.batch > 1:
        return "its kernels take no batch"
    if product.rows % _FP4_BAND:  # AITER asks its callers to pad the result
        return f"the rows are not a multiple of {_FP4_BAND}"
    return _too_large(product.rows, product.columns, padded_depth // 2, 2 * product.columns)


def _too_large(rows: int, columns: int, factor_row_bytes: int, result_row_bytes: int) -> str | None:
    rows += _MAX_TILE_ROWS
    if max(rows * factor_row_bytes, columns * factor_row_bytes, rows * result_row_bytes) >= _MAX_BYTES:
        return "a matrix is too large for 32-bit offsets"
    return None


def _slots(
    rows: int, columns: int, depth: int, *, result: int, result_stride: int, factor_stride: int
) -> dict[str, Pointer | float | int]:
    """The arguments that both families start with, for D = alpha * A @ B.T + beta * C."""
    strides = {"D": result_stride, "C": result_stride, "A": factor_stride, "B": factor_stride}
    return {
        "D": Pointer(result),
        "C": Pointer(None),
        "A": Pointer(0),
        "B": Pointer(1),
        "alpha": 1.0,
        "beta": 0.0,
        **{f"stride{name}{axis}": 0 if axis else step for name, step in strides.items() for axis in (0, 1)},
        "Mdim": rows,
        "Ndim": columns,
        "Kdim": depth,
    }


def _transposed(rows: int, columns: int) -> Arrangement:
    return Arrangement((1, rows, columns), (rows, columns), (1, 0))


def _scales(lines: int, depth: int) -> Arrangement:
    """Each lane loads one word a step, with the scales of two rows at two depths."""
    shape = (lines // _FP4_BAND, 2, 16, depth // _FP4_STEP, 2, 4)
    return Arrangement((1, lines, depth // 32), shape, (0, 3, 5, 2, 4, 1))
