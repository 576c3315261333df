"""Chooses a matmul's schedule on one core: skinny or blocked, then its blocks, packing and instruction."""

from __future__ import annotations

from jax_tenon.choices.options import choose
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import I32, DType
from jax_tenon.compiler.loops.contraction import ContractionDims, contraction_dims, points
from jax_tenon.compiler.loops.expr import Form, post_order
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.blocking import block_size, size_options, whole
from jax_tenon.compiler.targets.cpu.matmul.dot_instructions import (
    MULTIPLY_ADD,
    as_fields,
    as_words,
    select_instruction,
)
from jax_tenon.compiler.targets.cpu.matmul.schedule import (
    MIN_PACKED_BYTES,
    MatmulSchedule,
    QuantisedSchedule,
    is_contiguous,
    stride,
    stride_over,
)
from jax_tenon.compiler.targets.cpu.matmul.skinny import schedule_skinny
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.vectorise import jammed_side

_MAX_PACKED_BYTES = 4 << 20
_LONG_K = 512
_FEW_ROWS = 256
_MAX_BLOCK_K = 4096  # a microkernel sums no more
_MAX_UNPACKED_USES = 80  # of each element of a large rhs
_MIN_UNROLLED_FLOPS = 24 << 20  # below this, unrolling takes longer to compile than it saves
_CLASHING_BYTES = 2048  # rows that are a multiple of this apart share one or two sets of L1


def schedule_matmul(stage: Stage, dims: ContractionDims, target: CpuTarget) -> MatmulSchedule:
    return schedule_skinny(stage, dims, target) or schedule_blocked(stage, dims, target)


def quantised_schedule(stage: Stage, target: CpuTarget) -> QuantisedSchedule | None:
    has_products = any(x.operands[-1].op is Op.MUL for x in stage.reductions)
    if not has_products or all(x.access.array.bytes < MIN_PACKED_BYTES for x in stage.accesses):
        return None
    from jax_tenon.compiler.targets.cpu.matmul.quantised import schedule_quantised

    return schedule_quantised(stage, target)


def oriented_dims(stage: Stage) -> ContractionDims | None:
    """Makes the best axis for vectors the only one of N. That may swap the operands, and adds to the batch.

    None if M, N or K is missing, or for a direct convolution. The stage then runs as a plain loop nest.
    """
    dims = contraction_dims(stage)
    if dims is None or not (stage.ragged or (dims.m and dims.n and dims.k)) or jammed_side(stage):
        return None
    store, rows, columns = stage.stores[0], dims.m, dims.n or (Axis(1),)

    narrow = _narrow_side(dims)

    def merit(axis: Axis) -> tuple[int, bool, bool, bool, int]:
        # The lhs is packed again for each point of the axes that join the batch.
        is_alone = len(columns if axis in columns else rows) == 1 and axis.extent >= 16
        is_dense = stride(store, axis) == 1 and axis.extent >= 16
        is_long = is_dense and axis.extent >= 128
        return (
            min(axis.extent, 8),
            is_alone or is_long,
            axis in narrow,
            is_dense,
            min(axis.extent, 64) + (axis in columns),
        )

    n = max(columns if stage.ragged else _short_side_of_bytes(dims) or columns + rows, key=merit)
    lhs, rhs, _, m, _, k = dims.transposed() if n in rows else dims
    is_transposed = is_contiguous(lhs, m)
    m = tuple(sorted(m, key=lambda axis: -stride(lhs if is_transposed else store, axis)))
    k = tuple(sorted(k, key=lambda axis: -stride(rhs if is_transposed else lhs, axis)))
    return ContractionDims(lhs, rhs, tuple(x for x in stage.axes if x not in (n, *m)), m, (n,), k)


def _narrow_side(dims: ContractionDims) -> tuple[Axis, ...]:
    """A side whose operand is a panel as it lies, if K is so long that transposing the result costs little.

    The other operand then needs no packing either. Such is the gradient of a narrow layer's weights.
    """
    for wide, x, _, many, few, k in (dims, dims.transposed()):
        if len(few) == len(k) == 1 and x.op is wide.op is Form.LOAD and k[0].extent >= _LONG_K:
            size = few[0].extent * x.dtype.size
            is_panel = size in (128, 256) and stride(x, few[0]) == 1 and stride(x, k[0]) == few[0].extent
            if is_panel and points(many) > few[0].extent and is_contiguous(wide, many):
                return few
    return ()


def _short_side_of_bytes(dims: ContractionDims) -> tuple[Axis, ...]:
    """A side that is quicker to transpose, with the result, than the other operand, which lies along K."""
    most = min(64, max(16, dims.sizes[2] // 8))
    for x, _, _, many, few, k in (dims, dims.transposed()):
        is_bytes = x.op is Op.CONVERT and x.dtype is I32 and x.operands[0].dtype.size == 1
        if is_bytes and len(few) == 1 and few[0].extent <= min(most, points(many)) and is_contiguous(x, k):
            return few
    return ()


def schedule_blocked(stage: Stage, dims: ContractionDims, target: CpuTarget) -> MatmulSchedule:
    """As in BLIS: a block of the rhs fills half of L2, and the lhs streams past it."""
    instruction = MULTIPLY_ADD if stage.ragged else select_instruction(dims, target.machine)
    fields = as_fields(dims, instruction.group) if instruction.group > 1 else None
    dims, ragged = as_words(fields, instruction.group) if fields else dims, stage.ragged and stage.ragged.axis
    (m, n, k), size = dims.sizes, dims.lhs.dtype.size
    register_m, register_n = _register_block(target, dims.lhs.dtype, instruction.group, n)
    room = min(target.l2_bytes // 2, 384 << 10) // size
    is_transposed, packs_lhs = is_contiguous(dims.lhs, dims.m), _packs_lhs(dims, register_n, target)

    # The lhs is packed again for each block of N, so then the blocks must be wide.
    narrowest = min(n, 64 if not packs_lhs else 256 if is_transposed else 128)
    block_k = block_size(k, min(_MAX_BLOCK_K, max(256, room // narrowest)))
    is_far = any(
        x.op is Form.LOAD and x.access.array.bytes >= target.l2_bytes for x in post_order([dims.rhs])
    )
    if is_far and m <= _FEW_ROWS and k > _LONG_K and not fields:
        block_k = block_size(k, 256)  # leaves room in L2 for the next block, which is being prefetched
    block_k = min(block_k, 64) if ragged in dims.k else block_k
    block_k = choose("depth", block_k, size_options(k, 8, _MAX_BLOCK_K))
    block_n = min(1024, max(register_n, room // block_k // register_n * register_n))
    if block_n < n < block_n + register_n:  # a second block would mostly repeat the first
        block_n = n
    if block_n < n or n > register_n:
        widths = size_options(n, register_n, 2048, register_n)
        block_n = choose("columns", block_n, (x for x in widths if x * block_k * size <= _MAX_PACKED_BYTES))

    row_bytes = stride(dims.rhs, dims.k[-1]) * size if dims.k else 0
    # Rows that are far apart compete for the same few cache sets.
    reach = k * row_bytes * (1 if m < 4 * register_m else 8)
    packs_rhs = row_bytes > 256 and reach > (target.l1_bytes if m > 2 * register_m else target.l2_bytes)
    if m <= 8 * register_m and register_n * size >= 4 * CACHE_LINE:  # a wide block has time to wait for L2
        packs_rhs &= k * row_bytes > target.l2_bytes // 2
    is_cold = _is_used_too_little_to_pack(stage, dims, register_m, target)
    packs_rhs = choose("packs right", packs_rhs and not is_cold, (False, True))
    is_cold &= not packs_rhs

    block_m = max(register_m, min(48, 8192 // min(block_n, n), 16384 // block_k if packs_lhs else 48))
    panel = 0
    if ragged in dims.m:
        block_m = register_m
    elif is_transposed and packs_lhs:
        # Several cache lines of each row are read at once, but go to panels that fit L1.
        block_m, panel = (64, 16) if dims.m[-1].extent >= 64 else (16, 0)
        panel = panel and choose("left panel", panel, (register_m, 2 * register_m, 8, 32))
    if ragged not in dims.m or m > register_m:
        heights = (register_m * x for x in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32))
        block_m = choose("rows", block_m, (x for x in heights if x < m + register_m))

    is_large = is_cold or stage.flops * stage.repeats >= _MIN_UNROLLED_FLOPS
    k_unroll = choose("depth unrolling", 4 if is_large else 1, (1, 2, 4, 8))
    return MatmulSchedule(
        dims,
        block=(block_m, block_n, block_k),
        registers=(register_m, register_n),
        lhs="packed" if packs_lhs else "in place",
        rhs="packed" if packs_rhs else "in place",
        prefetch=choose("depth prefetching", 8 * is_cold, (0, 4, 8, 16, 32)) if k_unroll > 1 else 0,
        instruction=instruction,
        fields=fields,
        k_unroll=k_unroll,
        lhs_panel=panel,
        accumulated_rows=max(block_m, room // min(block_n, n)),
        n_outermost=choose("columns outermost", False, (True,)),
        looks_ahead=k_unroll > 1 and not ragged and not fields and choose("lookahead", True, (False, True)),
    )


def _register_block(target: CpuTarget, dtype: DType, group: int, n: int) -> tuple[int, int]:
    """M and N whose accumulators fill the registers, less a row of the rhs and a broadcast of the lhs."""
    machine, lanes, registers = target.machine, target.lanes(dtype), target.machine.vector_registers
    is_fused = machine.has_fma if dtype.is_float else group > 1 and machine.has_vnni
    rows, usual = 6 if is_fused or registers > 16 else 4, min(64 // lanes, registers // 8)
    # With few accumulators to a row, a short block would not hide their latency.
    rows = 8 if n <= lanes * (usual - 1) else rows
    vectors = choose("register vectors", usual, (n for n in (1, 2, 3, 4, 6) if n * lanes <= 64))
    most = min(14, (registers - 1) // vectors - 1)
    rows = choose("register rows", rows if vectors == usual else most, range(max(1, most // 2), most + 1))
    return rows, vectors * lanes


def _packs_lhs(dims: ContractionDims, register_n: int, target: CpuTarget) -> bool:
    lhs, size, k = dims.lhs, dims.lhs.dtype.size, dims.sizes[2]
    if lhs.op is not Form.LOAD or lhs.access.checks:
        return True
    if len(dims.k) > 1:  # the rhs has split it, as blocks of quantised weights do
        return stride_over(lhs, whole(dims.k)) != 1 or stride_over(lhs, whole(dims.m)) is None
    k_bytes = sum(stride(lhs, axis) for axis in dims.k) * size
    packs = k_bytes != size and k * k_bytes > target.l1_bytes // 2
    # A transposed lhs can stay where it is if its rows do not clash, though each step reads another line.
    if is_contiguous(lhs, dims.m) and k_bytes % (_CLASHING_BYTES // 2):
        # Wide register blocks have time to wait for L2.
        is_cheap = k * CACHE_LINE <= 1.5 * target.l1_bytes or register_n * size >= 4 * CACHE_LINE
        packs &= not is_cheap or lhs.access.array.bytes > 16 * target.l2_bytes
    return choose("packs left", packs, (False, True))


def _is_used_too_little_to_pack(
    stage: Stage, dims: ContractionDims, register_m: int, target: CpuTarget
) -> bool:
    """Such are the weights under a small batch. Packing would wait for memory with the multipliers idle."""
    rhs, m = dims.rhs, dims.sizes[0]
    if rhs.op is not Form.LOAD or rhs.access.checks or len(dims.k) != 1:
        return False
    array, row_bytes = rhs.access.array, stride(rhs, dims.k[0]) * rhs.dtype.size
    if not is_contiguous(rhs, dims.n) or row_bytes <= 256 or array.bytes < target.l2_bytes // 2:
        return False
    uses = max(stage.trips(stage.loop_axes) * stage.repeats / array.size, m)
    if stage.ragged is not None and stage.ragged.axis in dims.m and len(array.shape) >= 3:
        uses = m / array.shape[-3]  # the groups share the rows out
    return uses <= (_MAX_UNPACKED_USES if row_bytes % _CLASHING_BYTES else 2 * register_m)
