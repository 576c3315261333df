"""What planning decides for a GPU kernel. Each kind of kernel adds its own fields, in its own module."""

from __future__ import annotations

from dataclasses import dataclass, fields

from jax_tenon.compiler.loops.contraction import ContractionDims, points
from jax_tenon.compiler.loops.expr import Buffer, Expr
from jax_tenon.compiler.loops.index import Axis


@dataclass(frozen=True)
class KernelSchedule:
    """Emission reads only this, the stage and the target. It never asks the tuner."""

    workgroup_size: int

    def __str__(self) -> str:
        lines = (f"  {field.name}: {_show(getattr(self, field.name))}" for field in fields(self))
        return "\n".join([type(self).__name__, *lines])


def _show(value: object) -> str:
    """The same text in every process: an axis is its extent, and a load is its array's type."""
    match value:
        case ContractionDims():
            return "batch={} M={} N={} K={}".format(points(value.batch), *value.sizes)
        case Axis():
            return str(value.extent)
        case Expr():
            return f"{value.dtype}{list(value.access.array.shape)}"
        case Buffer():
            return f"{value.size} bytes"
        case tuple():
            return f"[{', '.join(map(_show, value))}]"
    return str(value)
