"""Kernels that a backend brings ready-made, and the patterns that they can claim."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias


@dataclass(frozen=True)
class MatrixProduct:
    """result[batch, rows, columns] = left[batch, rows, depth] @ right[batch, depth, columns].

    Arrays are row-major, and a transposed one has its last two axes swapped in memory. Types are
    NumPy or ml_dtypes names. Floats narrower than float32 must be summed in float32, and
    nothing may be rounded to a type narrower than its own. Integers wrap around. No size is zero.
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

    def __str__(self) -> str:
        def factor(type: str, rows: int, columns: int, transposed: bool) -> str:
            batch = [self.batch] * (self.batch > 1)
            return f"{type}{[*batch, columns, rows]}.mT" if transposed else f"{type}{[*batch, rows, columns]}"

        left = factor(self.left_type, self.rows, self.depth, self.left_transposed)
        right = factor(self.right_type, self.depth, self.columns, self.right_transposed)
        return f"{left} @ {right} -> {self.result_type}"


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


Pattern: TypeAlias = MatrixProduct | Convolution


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


@dataclass(frozen=True)
class Declined:
    reason: str


class KernelLibrary:
    """A source of kernels. Libraries are asked in turn, and what all decline is generated as usual."""

    name: ClassVar[str]

    def claim(self, pattern: Pattern) -> LibraryKernel | Declined | None:
        """None is for a kind of pattern that the library has nothing to do with. More kinds may come."""
        return None
