"""Stride analysis: the order of axes that coalesces accesses, and the width of vector accesses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from jax_tenon.compiler.loops.contraction import points
from jax_tenon.compiler.loops.expr import Expr, Form, post_order
from jax_tenon.compiler.loops.index import Axis, Index
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.targets.gpu.values import max_access_lanes

_HUGE_STRIDE = 1 << 62
VECTOR_WIDTHS = (1, 2, 4, 8, 16)


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def accesses(roots: Iterable[Expr]) -> list[Expr]:
    return [x for x in post_order(roots) if x.op is Form.LOAD or x.op is Form.STORE]


def stride(access: Expr, axis: Axis) -> int:
    """In elements. It is huge if it varies, or if the access ignores the axis."""
    return abs(access.access.offset.stride(axis) or _HUGE_STRIDE)


def dominant_access(roots: Iterable[Expr]) -> Expr | None:
    """The access that touches the most memory, and of equals the last, which is a store if there is one."""

    def touched(x: Expr) -> int:
        return min(x.access.array.size, points(x.access.offset.axes))

    return max(reversed(accesses(roots)), key=touched, default=None)


def coalesced_order(axes: Iterable[Axis], access: Expr | None) -> tuple[Axis, ...]:
    """By falling stride, so that threads that take the axes in row-major order coalesce the access."""
    return tuple(axes if access is None else sorted(axes, key=lambda axis: -stride(access, axis)))


def contiguous_axis(access: Expr | None, axes: Iterable[Axis]) -> Axis | None:
    """The axis along which the access has a stride of 1 or 2, if any."""
    if access is None:
        return None
    return next((axis for axis in coalesced_order(axes, access)[-1:] if stride(access, axis) <= 2), None)


def widest_vector(axes: Sequence[Axis], roots: Iterable[Expr], limit: int) -> int:
    """How many consecutive elements of the last axis a thread should load or store as one vector."""
    dense = [x for x in accesses(roots) if axes and x.access.offset.stride(axes[-1]) == 1]
    if not dense:
        return 1
    widest = max(max_access_lanes(x.dtype) for x in dense)
    return math.gcd(axes[-1].extent, widest, next_power_of_two(limit + 1) // 2 or 1)


def vectorise(axes: Sequence[Axis], width: int) -> tuple[tuple[Axis, ...], list[Substitution]]:
    """Splits the last axis by `width`. Returns the outer axes, and a substitution for each vector element."""
    if width == 1:
        return tuple(axes), [Substitution()]
    outer = Axis(axes[-1].extent // width, axes[-1].nesting)
    start: Index = outer.index * width
    return (*axes[:-1], outer), [Substitution({axes[-1]: start + i}) for i in range(width)]
