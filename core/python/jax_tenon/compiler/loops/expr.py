"""Scalar expressions: what one iteration of a loop nest computes and stores."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import StrEnum, auto
from typing import TypeAlias

import numpy as np

from jax_tenon.compiler.graph.ops import Op, Shape
from jax_tenon.compiler.graph.rounding import rounds
from jax_tenon.compiler.graph.types import BOOL, I32, I64, DType
from jax_tenon.compiler.loops.index import ZERO, Atom, Axis, Index, combine, intern
from jax_tenon.support.structs import NamedTuple

_MAX_FOLDED_BYTES = 16 << 10


class Buffer:
    """A run of device memory, which holds one array after another."""

    def __init__(self, size: int, label: str = "", constant: bytes | None = None) -> None:
        self.size, self.label, self.constant = size, label, constant
        self.replacement: Buffer | None = None  # the buffer that it has been merged into
        self.is_steady = constant is not None  # whether no step writes it
        self.packs: tuple[int, list[Buffer], bool] | None = None  # the fields of a `PackCache`

    @property
    def final(self) -> Buffer:
        """The buffer that is really allocated: the root, in union-find's terms."""
        buffer = self
        while buffer.replacement is not None:
            buffer = buffer.replacement
        return buffer


class Array:
    """A value that is kept in memory."""

    buffer: Buffer

    def __init__(self, dtype: DType, shape: Shape, elements: np.ndarray | None = None) -> None:
        self.dtype, self.shape = dtype, shape
        self.size = math.prod(shape)
        self.bytes = self.size * dtype.size
        self.elements = elements  # of a constant
        # Loads from a small constant may be folded, and so its elements are part of a kernel's identity.
        self.is_foldable = elements is not None and self.bytes <= _MAX_FOLDED_BYTES
        self.strides: Shape = (1,) * len(shape)
        if len(shape) > 1:
            self.arrange(range(len(shape)))

    def arrange(self, order: Sequence[int]) -> None:
        """Lays the axes out from major to minor."""
        strides, step = [0] * len(order), 1
        for d in reversed(order):
            strides[d], step = step, step * self.shape[d]
        self.strides = tuple(strides)

    def like(self, shape: Shape | None = None) -> Array:
        """A new array with the same layout."""
        result = Array(self.dtype, shape or self.shape)
        result.arrange(sorted(range(len(self.shape)), key=lambda d: -self.strides[d]))
        return result

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}@{id(self) % 0xFFFFF:05x}"


class Check(NamedTuple):
    """A bounds check on one axis of a flattened access."""

    at: Index
    size: int
    stride: int


class Access(NamedTuple):
    """A place in an array: an index for each axis, or once flattened a single offset.

    Under a pad or a concatenation a load may fall outside. Its value is then not used, and the
    emitter keeps it from touching memory. A flattened access lists such axes in `checks`.
    """

    array: Array
    indices: tuple[Index, ...]
    checks: tuple[Check, ...] | None = None

    def flattened(self) -> Access:
        if self.checks is not None:
            return self
        array, indices, _ = self
        offset = self.offset
        checks: tuple[Check, ...] = ()
        for at, size, stride in zip(indices, array.shape, array.strides, strict=True):
            if at.low < 0 or at.high >= size:
                checks += (Check(at, size, stride),)
        if checks and offset.is_affine and not all(c.at.is_affine for c in checks):
            checks = (Check(offset, array.size, 1),)  # a reshape has cancelled out
        return Access(array, (offset,), checks)

    @property
    def offset(self) -> Index:
        indices = self.indices
        if self.checks is not None or len(indices) == 1:
            return indices[0]
        return combine(zip(indices, self.array.strides, strict=True)) if indices else ZERO


class Combiner(NamedTuple):
    """A scalar function: the reducer of a reduction, or the comparator of a sort."""

    arguments: tuple[Expr, ...]  # the accumulators, then the elements
    results: tuple[Expr, ...]


class Reduction(NamedTuple):
    axes: tuple[Axis, ...]
    combiner: Op | Combiner  # a monoid may be applied in any order; anything else goes in order
    dense: bool = False  # a matmul that is worth blocking and packing

    @property
    def monoid(self) -> Op:
        assert isinstance(self.combiner, Op)
        return self.combiner


class Sorting(NamedTuple):
    along: Axis
    writes_keys: bool  # rather than the start of the permutation
    comparator: Combiner | None  # None for unsigned keys


class Fourier(NamedTuple):
    length: int
    is_plain: bool  # complex, with no twiddles
    # For each load, and then for the store: what it is to the driver's routine, and its axis along a signal.
    roles: tuple[str, ...]
    along: tuple[Axis, ...]


class Form(StrEnum):
    CONSTANT = auto()  # detail: the number, or the bits of a narrow type
    POSITION = auto()  # detail: Index
    WITHIN = auto()  # detail: Bounds; whether 0 <= index < size
    LOAD = auto()  # detail: Access
    STORE = auto()  # (value); detail: Access
    REDUCE = auto()  # (*initial, *elements); detail: Reduction
    PICK = auto()  # (a REDUCE by a Combiner); detail: which accumulator
    SORT = auto()  # (*loads) along one row; detail: Sorting. Its store stands for the whole row.
    DFT = auto()  # (*loads) of one signal and the tables; detail: Fourier. It is one part of the result.
    PERMUTE = auto()  # (a vector, positions in it); only while a kernel is emitted
    DOT = auto()  # (two words of narrow fields); only as a sum's element, in a nest that is being emitted
    ARGUMENT = auto()  # of a Combiner


class Bounds(NamedTuple):
    at: Index
    size: int


Detail: TypeAlias = "int | float | Index | Bounds | Access | Reduction | Sorting | Fourier | None"

_NO_AXES: frozenset[Axis] = frozenset()
_MAX_POSITION = 1 << 60
# A global is quicker to read than a member of an enum.
_CONSTANT, _POSITION, _LOAD, _REDUCE = Form.CONSTANT, Form.POSITION, Form.LOAD, Form.REDUCE


class Expr:
    """`op` is a Form or an elementwise Op. `axes` are those that the value depends on."""

    __slots__ = ("axes", "detail", "dtype", "indices", "inputs", "op", "operands", "reduces")

    # `detail` under the type that it has for each form. Each is another name of its slot.
    number: int | float  # CONSTANT
    index: Index  # POSITION
    bounds: Bounds  # WITHIN
    access: Access  # LOAD, STORE
    reduction: Reduction  # REDUCE
    picked: int  # PICK
    sorting: Sorting  # SORT
    fourier: Fourier  # DFT

    def __init__(
        self, op: Form | Op, dtype: DType, operands: tuple[Expr, ...] = (), detail: Detail = None
    ) -> None:
        self.op, self.dtype = op, dtype
        self.operands, self.detail = operands, detail
        axes, reduces, inputs = _NO_AXES, False, operands
        indices: tuple[Index, ...] = ()
        if detail is not None:
            if type(detail) is Access:
                indices = detail.indices
                if detail.checks:
                    indices += tuple([check.at for check in detail.checks])
            elif type(detail) is Index:
                indices = (detail,)
            elif type(detail) is Bounds:
                indices = (detail.at,)
            for index in indices:
                axes = axes | index.axes if axes else index.axes
                if not index.is_affine:
                    inputs += tuple([atom.expr for atom in index.atoms() if type(atom) is Lookup])
        for x in inputs:
            if x.reduces:
                reduces = True
            if not axes:
                axes = x.axes
            elif x.axes is not axes and not x.axes <= axes:
                axes = axes | x.axes
        if op is _REDUCE:
            axes, reduces = axes.difference(self.reduction.axes), True
        self.indices = indices
        self.inputs: tuple[Expr, ...] = inputs  # its operands, and what its indices look up
        self.axes: frozenset[Axis] = axes
        self.reduces: bool = reduces

    @property
    def index_inputs(self) -> tuple[Expr, ...]:
        """The values that its indices look up."""
        return self.inputs[len(self.operands) :]

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}>"


for _view in Expr.__annotations__:
    setattr(Expr, _view, vars(Expr)["detail"])


class Lookup(Atom):
    """An integer from the program's data, clamped to 0..high."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr, limit: int) -> None:
        super().__init__(0, limit, expr.axes)
        self.expr = expr

    def __repr__(self) -> str:
        return f"lookup{self.serial}"


def constant(number: int | float, dtype: DType) -> Expr:
    return Expr(_CONSTANT, dtype, (), number)


def literal(element: np.ndarray, dtype: DType) -> Expr:
    return constant(element.view(f"u{dtype.size}").item() if dtype.is_narrow else element.item(), dtype)


def apply(op: Op, dtype: DType, *operands: Expr) -> Expr:
    """Folds conditions, so that unrolling a pad or a concatenation leaves only the side that is taken."""
    first, last = operands[0].op, operands[-1].op
    if first is _CONSTANT or last is _CONSTANT:
        if first is _CONSTANT and op is Op.SELECT:
            return operands[1] if operands[0].number else operands[2]
        if dtype is BOOL and op is Op.AND:
            x, other = operands if first is _CONSTANT else operands[::-1]
            return other if x.number else x
    if first is _POSITION or last is _POSITION:
        return _on_positions(op, dtype, operands) or Expr(op, dtype, operands)
    return Expr(op, dtype, operands)


def _on_positions(op: Op, dtype: DType, operands: tuple[Expr, ...]) -> Expr | None:
    """Arithmetic on iotas stays an index, whose range and strides are known, unless it could overflow."""
    if any(x.op is not Form.POSITION and x.op is not Form.CONSTANT for x in operands) or dtype.is_narrow:
        return None
    indices = [x.index if x.op is Form.POSITION else Index((), int(x.number)) for x in operands]
    x, y = indices[0], indices[-1]
    result = None
    if op in (Op.LT, Op.LE, Op.EQ) and max(x.high, y.high, -x.low, -y.low) < _MAX_POSITION:
        gap = y - x - (op is Op.LT)
        return within(gap, 1 if op is Op.EQ else max(gap.high, 0) + 1)
    if op is Op.ADD or op is Op.SUB:
        result = x + y if op is Op.ADD else x - y
    elif op is Op.MUL and not (x.terms and y.terms):
        result = x * y.offset if x.terms else y * x.offset
    elif op is Op.CONVERT and dtype.is_integer:
        result = x
    elif not y.terms and x.low >= 0 and y.offset > 0:
        if op is Op.DIV or op is Op.REM:
            result = x.divmod(y.offset)[op is Op.REM]
        elif op is Op.SHIFT_RIGHT_LOGICAL and y.offset >= x.high.bit_length():
            result = Index((), 0)
    if result is None or max(result.high, -result.low) >= _MAX_POSITION:
        return None
    return (
        position(result, dtype) if dtype.limits[0] <= result.low <= result.high <= dtype.limits[1] else None
    )


def position(index: Index, dtype: DType | None = None) -> Expr:
    dtype = dtype or (I32 if max(-index.low, index.high) < 1 << 31 else I64)
    return Expr(Form.POSITION, dtype, (), index) if index.terms else constant(index.offset, dtype)


def within(index: Index, size: int) -> Expr:
    inside = index.low >= 0 and index.high < size
    if inside or index.high < 0 or index.low >= size:
        return constant(inside, BOOL)
    return Expr(Form.WITHIN, BOOL, (), Bounds(index, size))


def lookup(start: Expr, limit: int) -> Index:
    """A dynamic index: `start`, clamped to 0..limit."""
    if start.op is Form.CONSTANT:
        return Index((), min(max(int(start.number), 0), limit))
    if start.op is Form.POSITION:
        return start.index.clamp(limit)
    return intern(Lookup, start, limit).index


def load(access: Access) -> Expr:
    array = access.array
    if array.is_foldable and not any(index.terms for index in access.indices):
        assert array.elements is not None
        offset = min(max(access.offset.offset, 0), array.size - 1)
        return literal(array.elements.reshape(-1)[offset : offset + 1], array.dtype)
    return Expr(_LOAD, array.dtype, (), access)


def reduce(dtype: DType, operands: tuple[Expr, ...], reduction: Reduction) -> Expr:
    """Keeps the element of a dense reduction in the form lhs * rhs, even if that could be folded."""
    if reduction.dense and operands[1].op is not Op.MUL:
        operands = operands[0], Expr(Op.MUL, dtype, (operands[1], constant(1, dtype)))
    return Expr(Form.REDUCE, dtype, operands, reduction)


def reduction_rounds(x: Expr) -> bool:
    combiner = x.reduction.combiner
    if isinstance(combiner, Op):
        return rounds(combiner, x.dtype)
    return any(rounds(y.op, y.dtype) for y in post_order(combiner.results))


def store(access: Access, value: Expr) -> Expr:
    return Expr(Form.STORE, access.array.dtype, (value,), access)


def post_order(
    roots: Iterable[Expr],
    known: Container[Expr] = (),
    enter_reductions: bool = True,
    along: frozenset[Axis] | None = None,
) -> list[Expr]:
    """Each expression once, after its inputs.

    What is `known`, or varies `along` none of the given axes, is left out with all that only it needs.
    """
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack: list[tuple[Expr, Iterator[Expr]]] = []
    pending = iter(roots)
    while True:
        for x in pending:
            if x in seen or x in known or (along is not None and along.isdisjoint(x.axes)):
                continue
            seen.add(x)
            if x.inputs and (enter_reductions or x.op is not _REDUCE):
                stack.append((x, pending))
                pending = iter(x.inputs)
                break
            order.append(x)
        else:
            if not stack:
                return order
            x, pending = stack.pop()
            order.append(x)
