"""All that the GPU schedules know about a chip. It is data, so a new chip needs no new schedule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

# From a lane of the subgroup and a position in its vector to a row and a column of a matrix. The
# lane is not always an int, so use only +, and *, // and % by ints.
Layout: TypeAlias = Callable[[Any, int], tuple[Any, Any]]


@dataclass(frozen=True)
class MatrixInstruction:
    """totals[rows, columns] += left[rows, depth] @ right[depth, columns], by one whole subgroup.

    These are the accumulator, the lhs and the rhs, and `rows`, `columns` and `depth` are M, N and K.

    The target's prelude defines `function` as (left, right, totals) -> totals. Each is a vector of
    one lane's fragment: the totals as float, and the operands as integers that hold their bits. A lane's
    fragment of an operand must be consecutive along one axis.
    """

    function: str
    operand_type: str  # a NumPy or ml_dtypes name
    rows: int
    columns: int
    depth: int
    left: Layout
    right: Layout
    totals: Layout


@dataclass(frozen=True)
class GpuTarget:
    """Kernels take only pointers, in address space 1, and keep shared memory in address space 3.

    `prelude` is LLVM IR that defines these as `internal` and `alwaysinline`, or declares them:

        i32 @tenon.group()                  the workgroup's number in a grid of one dimension
        i32 @tenon.thread()                 the thread's number in its workgroup
        void @tenon.barrier()               waits for the workgroup, and orders its use of shared memory
        void @tenon.device_barrier()        also orders its use of device memory
        i32 @tenon.shuffle(i32 x, i32 lane) the x of that lane of the subgroup

    `compile` gets a module as LLVM prints it, with no triple, after inlining and with no variable
    left in memory. It returns an object for the driver's `module_load`.
    """

    prelude: str
    convention: str  # a kernel's linkage and calling convention
    compile: Callable[[str], bytes]
    subgroup: int  # threads in a subgroup, which is also called a warp or a wave
    shared_bytes: int  # of shared memory (LDS) that a workgroup may use
    units: int  # compute units, which run workgroups side by side
    threads: int = 256  # in every workgroup; a power of two, from `subgroup` to its square
    most_totals: int = 32  # 32-bit registers that a thread can spare for a matmul's accumulators
    most_arguments: int = 240
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    attributes: str = ""  # of a kernel
    atomic_scope: str = ""  # LLVM's name for all the threads of one device
    inlines_all: bool = False  # for chips on which a call needs a stack
    other_sizes: tuple[GpuTarget, ...] = ()  # the same chip with other `threads`, for tuning to try
    has_float64: bool = True  # without it such programs are refused; no other type's math needs it
    float_atomics: tuple[str, ...] = ()  # the types that `atomicrmw fadd` takes, of float32 and float64

    @property
    def saturating_threads(self) -> int:
        """About how many threads it takes to hide the latency of memory."""
        return 4 * self.units * self.threads
