"""Kernels that a backend brings ready-made, and the patterns that they can claim."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias


@dataclass(frozen=True)
class EpilogueStep:
    """One value of an epilogue, which is rounded to `type`. `operands` are the numbers of earlier steps.

    | `op` | The value |
    |---|---|
    | "total" | The product's element. It is step 0 |
    | "constant" | `number` |
    | "row", "column", "element" | From the kernel's next operand: [rows], [columns], or like the result |
    | "convert", "neg", "abs", "exp", "tanh", "logistic", "erf" | Of one operand |
    | "add", "sub", "mul", "div", "max", "min" | Of two. "max" and "min" keep a NaN |
    """

    op: str
    type: str
    operands: tuple[int, ...] = ()
    number: float = 0.0


@dataclass(frozen=True)
class MatrixProduct:
    """result[batch, rows, columns] = left[batch, rows, depth] @ right[batch, depth, columns].

    Arrays are row-major, and a transposed one has its last two axes swapped in memory. Types are
    NumPy or ml_dtypes names. Floats narrower than float32 must be summed in float32, and
    nothing may be rounded to a type narrower than its own. Integers wrap around. No size is zero.

    With an `epilogue`, the result is its last step, whose type is `result_type`. The product is first
    rounded to the type of step 0. Every other step is a float. The arrays that the steps read follow
    `right` among the operands, in the order of the steps.
    """

    batch: int
    rows: int
    columns: int
    depth: int
    left_type: str
    right_type: str
    result_type: str
    left_transposed: bool = False
    right_transposed: bool = False
    epilogue: tuple[EpilogueStep, ...] = ()

    def __str__(self) -> str:
        def factor(type: str, rows: int, columns: int, transposed: bool) -> str:
            batch = [self.batch] * (self.batch > 1)
            return f"{type}{[*batch, columns, rows]}.mT" if transposed else f"{type}{[*batch, rows, columns]}"

        left = factor(self.left_type, self.rows, self.depth, self.left_transposed)
        right = factor(self.right_type, self.depth, self.columns, self.right_transposed)
        work = [step.op for step in self.epilogue if step.operands]
        return f"{left} @ {right}{', then ' * bool(work)}{', '.join(work)} -> {self.result_type}"


@dataclass(frozen=True)
class GroupedProduct:
    """result[rows, columns] from left[rows, depth], right[groups, depth, columns] and bounds[groups + 1].

    Group g has the rows from bounds[g] up to bounds[g + 1]. The bounds are int32, never fall, and lie
    from 0 to `rows`. The kernel must write zero in the rows that are in no group.
    """

    groups: int
    rows: int
    columns: int
    depth: int
    left_type: str
    right_type: str
    result_type: str
    right_transposed: bool = False

    def __str__(self) -> str:
        matrix = (self.columns, self.depth) if self.right_transposed else (self.depth, self.columns)
        right = f"{self.right_type}{[self.groups, *matrix]}{'.mT' * self.right_transposed}"
        return f"{self.left_type}{[self.rows, self.depth]} @ {right} by groups of rows -> {self.result_type}"


@dataclass(frozen=True)
class ScaledProduct:
    """result[batch, rows, columns] in MXFP4, from left, right, and then the scales of each.

    left[batch, rows, depth / 2] and right[batch, columns, depth / 2] are bytes that hold two E2M1
    numbers, the earlier in the low bits. Their scales, [batch, rows or columns, depth / 32], are E8M0.
    """

    batch: int
    rows: int
    columns: int
    depth: int  # a multiple of 32
    result_type: str

    def __str__(self) -> str:
        batch = [self.batch] * (self.batch > 1)
        left, right = ([*batch, lines, self.depth] for lines in (self.rows, self.columns))
        return f"mxfp4{left} @ mxfp4{right}.mT -> {self.result_type}"


@dataclass(frozen=True)
class Attention:
    """softmax(scale * query @ key.T) @ value for each head, with the scores and sums in float32.

    The query and the result are [batch, queries, heads, width]. The key and the value are
    [batch, keys, key_heads, width], and each of their heads serves neighbouring heads of the query.
    If it is causal, query i sees the keys up to i + causal_offset, which is never negative.
    The weights may be rounded to `weight_type` for the second product. The scale is positive.
    """

    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    width: int
    type: str
    weight_type: str  # `type` or float32
    result_type: str  # likewise
    scale: float
    causal_offset: int | None = None

    def __str__(self) -> str:
        query = [self.batch, self.queries, self.heads, self.width]
        key = [self.batch, self.keys, self.key_heads, self.width]
        kind = "attention" if self.causal_offset is None else "causal attention"
        return f"{kind} of {self.type}{query} to {self.type}{key}"


@dataclass(frozen=True)
class Convolution:
    """result[batch, *space, out] from input[batch, *space, in] and kernel[*space, in / groups, out].

    A dilation of 1 is none, and negative padding crops. Types and sums are as in `MatrixProduct`.
    """

    input_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    result_shape: tuple[int, ...]
    input_type: str
    kernel_type: str
    result_type: str
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int = 1

    def __str__(self) -> str:
        settings = {
            "strides": self.strides,
            "input dilation": self.input_dilation,
            "kernel dilation": self.kernel_dilation,
        }
        parts = [
            f"{self.input_type}{list(self.input_shape)} convolved with "
            f"{self.kernel_type}{list(self.kernel_shape)} -> {self.result_type}{list(self.result_shape)}",
            *(f"{name} {list(steps)}" for name, steps in settings.items() if any(n != 1 for n in steps)),
            *[f"padding {list(self.padding)}"] * any(map(any, self.padding)),
            *[f"{self.groups} groups"] * (self.groups > 1),
        ]
        return ", ".join(parts)


Pattern: TypeAlias = MatrixProduct | GroupedProduct | ScaledProduct | Attention | Convolution


@dataclass(frozen=True)
class Arrangement:
    """How a kernel wants an operand: padded with zero bits to `padded`, reshaped, and then transposed.

    The pattern's own axes are those in memory: a batch of 1 counts, and a transposed factor's are swapped.
    """

    padded: tuple[int, ...]  # in the pattern's own axes
    shape: tuple[int, ...]
    order: tuple[int, ...]


@dataclass(frozen=True)
class LibraryKernel:
    """One launch, whose arguments are the operands, the result, and then scratch memory if it has any."""

    code: bytes  # an object for the driver's `module_load`
    symbol: str  # within a program, one symbol must always come with the same code
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0
    scratch_bytes: int = 0
    reason: str = ""  # why it was chosen, for `tenon explain`
    arrangements: tuple[Arrangement | None, ...] = ()  # of the first operands


@dataclass(frozen=True)
class Declined:
    reason: str
    temporary: bool = False  # another try may succeed, as after a failed build, so the program is not cached


class KernelLibrary:
    """A source of kernels. Libraries are asked in turn, and what all decline is generated as usual.

    One that `fuses_epilogues` is offered a product with its epilogue first. If it declines, it is offered
    the bare product, before the next library is asked. Other libraries see only the bare product.
    """

    name: ClassVar[str]
    fuses_epilogues: ClassVar[bool] = False

    def claim(self, pattern: Pattern) -> LibraryKernel | Declined | None:
        """None is for a kind of pattern that the library has nothing to do with. More kinds may come."""
        return None
