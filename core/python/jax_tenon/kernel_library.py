"""Kernels that a backend brings ready-made, and the patterns that they can claim."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias


@dataclass(frozen=True)
class MatrixProduct:
    """result[batch, rows, columns] = left[batch, rows, depth] @ right[batch, depth, columns].

    Arrays are row-major, and a transposed one has its last two axes swapped in memory. Types are
    NumPy or ml_dtypes names. Floats narrower than float32 must be summed in float32.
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


@dataclass(frozen=True)
class Convolution:
    """result[batch, *space, out] from input[batch, *space, in] and kernel[*space, in / groups, out]."""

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


Pattern: TypeAlias = MatrixProduct | Convolution


@dataclass(frozen=True)
class LibraryKernel:
    """One launch, whose arguments are the operands, the result, and then scratch memory if it has any."""

    code: bytes  # an object for the driver's `module_load`
    symbol: str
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
