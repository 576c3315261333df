"""The opcodes of the graph IR, and their attributes."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any

from jax_tenon.compiler.graph.types import DType
from jax_tenon.support.structs import NamedTuple, dataclass

if TYPE_CHECKING:
    from jax_tenon.api.kernel_library import LibraryKernel

Shape = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]


class Op(StrEnum):
    # Elementwise primitives, with StableHLO's meaning. Operands and result have one shape.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    REM = auto()
    MAX = auto()
    MIN = auto()
    NEG = auto()
    ABS = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT_LOGICAL = auto()
    SHIFT_RIGHT_ARITHMETIC = auto()
    POPCOUNT = auto()
    LEADING_ZEROS = auto()
    THREEFRY = auto()  # (key, counter), all uint64; see `threefry.py`. Only the CPU target keeps it whole
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    SELECT = auto()
    CONVERT = auto()
    BITCAST = auto()  # between types of one width
    FMA = auto()  # a * b + c with one rounding
    MUL_ADD = auto()  # a * b + c with one rounding or two, whichever is faster, like llvm.fmuladd
    FLOOR = auto()
    CEIL = auto()
    ROUND_EVEN = auto()
    SQRT = auto()
    CBRT = auto()
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    TANH = auto()
    ERF = auto()
    LGAMMA = auto()  # only the CPU target makes this and the next
    DIGAMMA = auto()
    POW = auto()
    ATAN2 = auto()

    # Elementwise ops that are decomposed before fusion.
    SIGN = auto()
    ROUND_AWAY = auto()
    RSQRT = auto()
    LOGISTIC = auto()
    IS_FINITE = auto()
    REDUCE_PRECISION = auto()  # attribute: (exponent bits, mantissa bits)
    ORDER_KEY = auto()  # an unsigned integer that sorts as the operand does in the total order
    COMPLEX = auto()
    REAL = auto()
    IMAG = auto()

    # Structural primitives.
    PARAMETER = auto()  # attribute: position
    CONSTANT = auto()  # attribute: Literal
    IOTA = auto()  # attribute: axis
    VIEW = auto()  # attribute: Window
    # With an attribute, it is an optimization barrier: it keeps the shape, and neither CSE nor any
    # rule looks through it.
    RESHAPE = auto()
    PAD = auto()  # (x, scalar); attribute: (low, high, interior) for each axis
    CONCATENATE = auto()  # attribute: axis
    GATHER = auto()  # (x, *starts), each start shaped like the result; attribute: Window
    # (x, updates, mask, *starts), all but x of one shape; attribute: Window. Where the mask holds,
    # writes the update, or region(old, update) if there is a region, in row-major order of updates.
    SCATTER = auto()
    REDUCE = auto()  # (*inputs, *initial scalars); attribute: axes; a tuple of results; a combiner region
    SCAN = auto()  # an inclusive prefix scan; attribute: Scan
    DOT = auto()  # attribute: DotAxes. The result's axes are batch, M (from lhs), then N (from rhs).
    # A grouped GEMM of (lhs, rhs, bounds), where group g spans bounds[g] to bounds[g + 1]; attribute:
    # whether K is ragged. Ragged M: [m, k] x [g, k, n] -> [m, n]. Ragged K: [m, k] x [k, n] -> [g, m, n].
    GROUPED_DOT = auto()
    # (initial, terms, offsets); attribute: Segments. Along its axis, result r combines initial r with the
    # terms from offsets[r] up to offsets[r + 1]. Only the CPU target makes it.
    SEGMENT_REDUCE = auto()
    SORT_KEYS = auto()  # sorts unsigned 32 or 64-bit keys along the last axis
    # A stable argsort along the last axis, cut to the result's length. It sorts one operand of
    # unsigned 32 or 64-bit keys, or any operands by a comparator region.
    SORT_ORDER = auto()
    DFT = auto()  # a batch of 1-D transforms by a driver's routine; attribute: Dft; a tuple of results
    # (*carries, *invariants); regions: (condition, body), which take all the operands, and the body
    # returns the carries; attribute: Trips, once the loop has been analysed; a tuple of results.
    WHILE = auto()
    CASE = auto()  # (selector, *operands); each region takes the operands; a tuple of results
    CUSTOM_CALL = auto()  # attribute: Call; a tuple of results
    RESULT = auto()  # attribute: position in the operand's tuple
    AFTER_ALL = auto()

    # Structural ops that are decomposed before fusion.
    REINTERPRET = auto()  # a bitcast between widths, which adds or removes a last axis
    # A variadic SCATTER: (*arrays, *updates, mask, *starts); a tuple of results;
    # the region takes (*old, *updates).
    JOINT_SCATTER = auto()
    CONVOLUTION = auto()  # attribute: Convolution
    REDUCE_WINDOW = auto()  # like REDUCE; attribute: Sliding
    SELECT_AND_SCATTER = auto()  # (x, source, scalar); attribute: Sliding; two regions
    SCALED_PRODUCT = auto()  # a reduction by MUL; attribute: axes; results: (mantissa, int64 exponent)
    SORT = auto()  # attribute: axis; a tuple of results; a comparator region
    TOP_K = auto()  # attribute: k; results: (values, int32 positions)
    FFT = auto()  # attribute: ("FFT" | "IFFT" | "RFFT" | "IRFFT", lengths)
    CHOLESKY = auto()  # attribute: lower
    TRIANGULAR_SOLVE = auto()  # attribute: Solve
    RANDOM_BITS = auto()  # (state); attribute: algorithm's name; results: (state, bits)


_ALL = list(Op)
ELEMENTWISE = frozenset(_ALL[: _ALL.index(Op.PARAMETER)])
ELEMENTWISE_PRIMITIVES = frozenset(_ALL[: _ALL.index(Op.SIGN)])
TRANSCENDENTAL = frozenset(_ALL[_ALL.index(Op.CBRT) : _ALL.index(Op.SIGN)])
COMPARISONS = frozenset({Op.EQ, Op.NE, Op.LT, Op.LE})
# Associative and commutative, with an identity.
MONOIDS = frozenset({Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR})


def identity(op: Op, dtype: DType) -> int | float:
    """The identity element of a monoid."""
    if op is Op.MUL:
        return 1
    if dtype.is_float:
        return {Op.ADD: -0.0, Op.MAX: -float("inf"), Op.MIN: float("inf")}[op]
    lowest, highest = dtype.limits
    return {Op.MAX: lowest, Op.MIN: highest, Op.AND: dtype.wrap(-1)}.get(op, 0)


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Window(NamedTuple):
    """An affine indexing map from an index of the result to an index of the array.

    Along the array's axis d the index is offsets[d] plus step * index[axis] for each (axis, step)
    in terms[d]. That covers slices, broadcasts, transposes, reversals and sliding windows. GATHER
    and SCATTER also add their i-th start, clamped to 0..limit, along axis d, where (d, limit) is
    dynamic[i]. Every index is in bounds.
    """

    offsets: Shape
    terms: tuple[Pairs, ...]
    dynamic: Pairs = ()
    unique: bool = False  # StableHLO's `unique_indices`: a scatter writes no element twice
    sorted: bool = False  # the indices are likely to be sorted. It is a hint, and no result depends on it

    def colliding_axes(self, shape: Shape) -> set[int]:
        """The axes of a scatter's updates, of this shape, along which two may hit the same element."""
        return {d for d, n in enumerate(shape) if n > 1} - {d for terms in self.terms for d, _ in terms}


class DotAxes(NamedTuple):
    """A dot's batch and contracting dimensions, as pairs of (lhs axis, rhs axis)."""

    batch: Pairs
    contracted: Pairs


class Scan(NamedTuple):
    axis: int
    reverse: bool
    op: Op
    sequential: bool  # whether it must not be reassociated into a parallel scan


class Segments(NamedTuple):
    axis: int
    op: Op


class Signals(NamedTuple):
    """Where a DFT finds or puts one real part of its signals, or a table."""

    role: str  # as the driver names it
    window: Window  # over the axes of the batch, and then the position in a signal
    length: int


class Dft(NamedTuple):
    length: int
    is_plain: bool  # complex, with no twiddles
    batch: Shape
    sources: tuple[Signals, ...]  # one for each operand
    targets: tuple[Signals, ...]  # one for each result, or two that share the only one
    in_place: bool = False  # whether the only result is an update of the first two operands, which are one


class Trips(NamedTuple):
    """What loop analysis found about a WHILE: its trip count, and its dead initial values."""

    known: int | None  # the trip count; if it is given, the condition is ignored
    overwritten: tuple[int, ...]  # carries whose initial values are never read
    parallel: bool = False  # the trips are independent tasks; see `parallel_for`


class Sliding(NamedTuple):
    """The window of a convolution or a reduce-window, as in XLA's `Window`."""

    sizes: Shape
    strides: Shape
    padding: Pairs
    base_dilation: Shape
    window_dilation: Shape


class Convolution(NamedTuple):
    """Input [batch, *spatial, feature], kernel [*spatial, in, out], result [batch, *spatial, feature]."""

    window: Sliding
    feature_groups: int
    batch_groups: int


class Solve(NamedTuple):
    """The options of a triangular solve."""

    left_side: bool
    lower: bool
    unit_diagonal: bool
    transpose: bool
    conjugate: bool


@dataclass(frozen=True, eq=False)
class Call:
    """A custom call to an XLA FFI handler or a library kernel. Every array is passed in row-major order."""

    target: str
    attributes: dict[str, Any]
    # The logical types that the handler sees. An operand in another layout is transposed beforehand.
    operand_types: tuple[TensorType, ...]
    result_types: tuple[TensorType, ...]
    # Layouts, as axes from major to minor, by which each operand and result has been transposed.
    operand_orders: tuple[Shape, ...]
    result_orders: tuple[Shape, ...]
    aliases: Pairs = ()  # (operand, result) that share memory
    has_effect: bool = False
    kernel: LibraryKernel | None = None  # launched in place of a handler
    flops: int = 0
    is_packed: bool = False  # its complex arrays have become real ones with a last axis of two
    shards: int = 1  # into how many the partitioner has cut its batch
