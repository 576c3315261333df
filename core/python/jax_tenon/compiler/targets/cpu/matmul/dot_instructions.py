"""The table of dot instructions, which multiply several narrow elements in each 32-bit lane and add them.

To add one, write its `emit` and put a row in `DOT_INSTRUCTIONS`. Packing and the microkernel follow the row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BF16, F32, I8, I16, I32, U8, DType
from jax_tenon.compiler.llvm import shuffles
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.machine import Machine
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.contraction import ContractionDims
from jax_tenon.compiler.loops.expr import Access, Array, Expr, Form
from jax_tenon.compiler.loops.index import ZERO, Axis
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.support.structs import NamedTuple


class DotInstruction(NamedTuple):
    name: str  # part of the microkernel's symbol, so each is different
    emit: Callable[[Value, Value, Value], Value]  # the lhs, a vector of the rhs, and the accumulator
    group: int = 1  # steps of K in each lane
    accumulator: DType | None = None  # must be the dot's result type. The operands' words are always int32
    lhs: tuple[DType, ...] = ()  # the types that each operand may have been widened from
    rhs: tuple[DType, ...] = ()
    is_available: Callable[[Machine], bool] = lambda _: True


def _multiply_add(lhs: Value, rhs: Value, acc: Value) -> Value:
    if acc.dtype.is_float:
        return apply(Op.MUL_ADD, [lhs, rhs, acc], acc.dtype)
    return apply(Op.ADD, [apply(Op.MUL, [lhs, rhs], acc.dtype), acc], acc.dtype)


def _pmaddwd(lhs: Value, rhs: Value, acc: Value) -> Value:
    """LLVM matches this pattern, and with the sum makes vpdpwssd where there is one."""
    products = lhs.splat(rhs.lanes).bitcast(I16).cast(I32) * rhs.bitcast(I16).cast(I32)
    even, odd = (products.shuffle(range(i, products.lanes, 2)) for i in range(2))
    return acc + (even + odd)


def _on_bfloat_pairs(name: str, lhs: Value, rhs: Value, acc: Value) -> Value:
    """Calls an intrinsic on whole registers, whose words it takes as pairs of LLVM's own bfloat."""
    f, kind = acc.function, f"<{2 * acc.lanes} x bfloat>"
    a, b = (f.effect(f"bitcast {y} to {kind}", y.dtype).text for y in (lhs, rhs))
    f.module.declarations[name] = f"declare {acc.type} @{name}({acc.type}, {kind}, {kind})"
    return f.effect(f"call {acc.type} @{name}({acc}, {kind} {a}, {kind} {b})", F32, acc.lanes)


def _vdpbf16ps(lhs: Value, rhs: Value, acc: Value) -> Value:
    """It flushes subnormals to zero, as all our arithmetic does."""
    return _by_registers([lhs, rhs, acc], partial(_on_bfloat_pairs, "llvm.x86.avx512bf16.dpbf16ps.512"))


def _bfmlal(lhs: Value, rhs: Value, acc: Value) -> Value:
    """Two widening FMAs. Arm's `bfdot` would take one, but rounds each sum to odd."""
    for half in "bt":
        acc = _by_registers([lhs, rhs, acc], partial(_on_bfloat_pairs, f"llvm.aarch64.neon.bfmlal{half}"))
    return acc


def _by_registers(values: Sequence[Value], emit: Callable[..., Value]) -> Value:
    """Calls `emit` on each whole register of the values, the last of which says how many lanes there are."""
    lanes, whole = values[-1].lanes, values[-1].function.machine.vector_bytes // 4
    padded = [shuffles.widen(x.splat(lanes), -(-lanes // whole) * whole, 0) for x in values]
    parts = ([x.shuffle(range(start, start + whole)) for x in padded] for start in range(0, lanes, whole))
    return shuffles.concatenate([emit(*part) for part in parts]).shuffle(range(lanes))


def _vpdpbusd(unsigned: Value, signed: Value, acc: Value) -> Value:
    """It wraps round, as a sum of int32 does."""

    def emit(x: Value, y: Value, z: Value) -> Value:
        return z.function.call_pure(f"llvm.x86.avx512.vpdpbusd.{32 * z.lanes}", I32, z.lanes, z, x, y)

    return _by_registers([unsigned, signed, acc], emit)


def _neon_dot(name: str, lhs: Value, rhs: Value, acc: Value) -> Value:
    def emit(x: Value, y: Value, z: Value) -> Value:
        intrinsic = f"llvm.aarch64.neon.{name}.v4i32.v16i8"
        return z.function.call_pure(intrinsic, I32, 4, z, x.bitcast(I8), y.bitcast(I8))

    return _by_registers([lhs, rhs, acc], emit)


def _swapped(emit: Callable[[Value, Value, Value], Value], lhs: Value, rhs: Value, acc: Value) -> Value:
    return emit(rhs, lhs, acc)


def _has(feature: str) -> Callable[[Machine], bool]:
    return lambda machine: feature in machine.features


_sdot, _udot, _usdot = (partial(_neon_dot, name) for name in ("sdot", "udot", "usdot"))
MULTIPLY_ADD = DotInstruction("fma", _multiply_add)
# The first that fits is taken.
DOT_INSTRUCTIONS = (
    DotInstruction("vdpbf16ps", _vdpbf16ps, 2, F32, (BF16,), (BF16,), _has("avx512bf16")),
    DotInstruction("vpdpbusd", _vpdpbusd, 4, I32, (U8,), (I8,), lambda m: m.has_vnni),
    DotInstruction(
        "vpdpbusd_swapped", partial(_swapped, _vpdpbusd), 4, I32, (I8,), (U8,), lambda m: m.has_vnni
    ),
    DotInstruction("sdot", _sdot, 4, I32, (I8,), (I8,), _has("dotprod")),
    DotInstruction("udot", _udot, 4, I32, (U8,), (U8,), _has("dotprod")),
    DotInstruction("usdot", _usdot, 4, I32, (U8,), (I8,), _has("i8mm")),
    DotInstruction("usdot_swapped", partial(_swapped, _usdot), 4, I32, (I8,), (U8,), _has("i8mm")),
    DotInstruction("bfmlal", _bfmlal, 2, F32, (BF16,), (BF16,), _has("bf16")),
    DotInstruction("pmaddwd", _pmaddwd, 2, I32, (I8, U8, I16), (I8, U8, I16), lambda m: m.is_x86),
)


def select_instruction(dims: ContractionDims, machine: Machine) -> DotInstruction:
    lhs, rhs = (x.operands[0].dtype if x.op is Op.CONVERT else None for x in (dims.lhs, dims.rhs))
    rows = instructions_for(lhs, rhs, dims.lhs.dtype, machine)
    return next((row for row in rows if any(axis.extent % row.group == 0 for axis in dims.k)), MULTIPLY_ADD)


def instructions_for(
    lhs: DType | None, rhs: DType | None, accumulator: DType, machine: Machine
) -> list[DotInstruction]:
    """Those that take these types, best first."""
    typed = (row for row in DOT_INSTRUCTIONS if lhs in row.lhs and rhs in row.rhs)
    return [row for row in typed if row.accumulator is accumulator and row.is_available(machine)]


def as_fields(dims: ContractionDims, group: int) -> ContractionDims:
    """The operands as the fields of the instruction's words, and last in K the axis that words run along."""

    def field(x: Expr) -> Expr:
        (source,) = x.operands
        return source if source.dtype.bits * group == 32 else e.apply(Op.CONVERT, I16, source)

    last = [axis for axis in dims.k if axis.extent % group == 0][-1]
    k = (*(axis for axis in dims.k if axis is not last), last)
    return dims._replace(lhs=field(dims.lhs), rhs=field(dims.rhs), k=k)


def as_words(dims: ContractionDims, group: int) -> ContractionDims:
    """The same matmul over 32-bit words, each of which holds `group` fields that are neighbours along K."""
    last, bits = dims.k[-1], 32 // group
    words = Axis(last.extent // group, last.nesting)

    def packed(x: Expr) -> Expr:
        x = e.apply(Op.CONVERT, I32, e.apply(Op.BITCAST, I16, x) if x.dtype is BF16 else x)
        fields = []
        for i in range(group):
            (field,) = Substitution({last: words.index * group + i})([x])
            field = e.apply(Op.AND, I32, field, e.constant((1 << bits) - 1, I32)) if i < group - 1 else field
            fields.append(e.apply(Op.SHIFT_LEFT, I32, field, e.constant(bits * i, I32)) if i else field)
        return reduce(partial(e.apply, Op.OR, I32), fields)

    return dims._replace(lhs=packed(dims.lhs), rhs=packed(dims.rhs), k=(*dims.k[:-1], words))


def words_in_place(x: Expr, fields: Axis, words: Axis, pointers: dict[Array, Value]) -> Expr | None:
    """Bytes that lie along K, loaded as words. None if more is done to them than to flip their bits."""
    if x.op is Op.BITCAST and x.operands[0].dtype.size == 1:
        return words_in_place(x.operands[0], fields, words, pointers)
    if x.op is Op.XOR and x.operands[1].op is Form.CONSTANT:
        mask = int.from_bytes(bytes([int(x.operands[1].number) & 0xFF] * 4), "little", signed=True)
        inner = words_in_place(x.operands[0], fields, words, pointers)
        return inner and e.apply(Op.XOR, I32, inner, e.constant(mask, I32))
    if x.op is not Form.LOAD or x.inputs or x.access.offset.stride(fields) != 1:
        return None
    start = x.access.offset - fields.index
    if start % 4 != ZERO:
        return None
    alias = Array(I32, (x.access.array.size // 4,))
    pointers[alias] = pointers[x.access.array]
    return e.load(Access(alias, (start // 4 + words.index,), ()))
