"""How axes walk memory, and so which of them neighbouring threads should take."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from jax_tenon.compiler.loops.expr import Expr, Form, post_order
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.targets.gpu.values import widest_run

_FAR = 1 << 62
RUNS = (1, 2, 4, 8, 16)  # the lengths that `run_length` may give


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def accesses(roots: Iterable[Expr]) -> list[Expr]:
    return [x for x in post_order(roots) if x.op is Form.LOAD or x.op is Form.STORE]


def stride(access: Expr, axis: Axis) -> int:
    """How far apart neighbours along the axis are. Far, if that varies or the access ignores the axis."""
    return abs(access.access.offset.stride(axis) or _FAR)


def busiest(roots: Iterable[Expr]) -> Expr | None:
    """The access that touches the most memory, and of equals the last, which is a store if there is one."""

    def touched(x: Expr) -> int:
        return min(x.access.array.size, volume(x.access.offset.axes))

    return max(reversed(accesses(roots)), key=touched, default=None)


def far_to_near(axes: Iterable[Axis], access: Expr | None) -> tuple[Axis, ...]:
    """Threads that take these axes in row-major order make the access coalesced."""
    return tuple(axes if access is None else sorted(axes, key=lambda axis: -stride(access, axis)))


def nearest_axis(access: Expr | None, axes: Iterable[Axis]) -> Axis | None:
    """The axis along which the access is dense, or nearly."""
    if access is None:
        return None
    return next((axis for axis in far_to_near(axes, access)[-1:] if stride(access, axis) <= 2), None)


def run_length(axes: Sequence[Axis], roots: Iterable[Expr], most: int) -> int:
    """How many neighbours along the last axis a thread should take, to access them at once."""
    dense = [x for x in accesses(roots) if axes and x.access.offset.stride(axes[-1]) == 1]
    if not dense:
        return 1
    widest = max(widest_run(x.dtype) for x in dense)
    return math.gcd(axes[-1].extent, widest, power_of_two_from(most + 1) // 2 or 1)


def in_runs(axes: Sequence[Axis], length: int) -> tuple[tuple[Axis, ...], list[Substitution]]:
    """The axes with the last counting runs, and what turns an expression into each element of a run."""
    if length == 1:
        return tuple(axes), [Substitution()]
    run = Axis(axes[-1].extent // length, axes[-1].nesting)
    start: Index = run.index * length
    return (*axes[:-1], run), [Substitution({axes[-1]: start + i}) for i in range(length)]
