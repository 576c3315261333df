"""The table of lowerings, and what each may ask about the node that it lowers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

Function = TypeVar("Function", bound=Callable[..., Any])
# An elementwise op takes traced scalars too. A view's result shares its operand's memory.
Kind = Literal["plain", "elementwise", "view"]

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_TYPES = {getattr(torch, name): jnp.dtype(name) for name in _NAMES.split()}


class Check(NamedTuple):
    """Where PyTorch raises an error for some values, and JAX would carry on."""

    holds: jax.Array
    error: type[Exception]
    message: str


@dataclass(frozen=True)
class Site:
    node: Node
    checks: list[Check]

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the first result."""
        return jax_type(tensors_in(self.node)[0].dtype)

    @property
    def wide(self) -> np.dtype[Any]:
        return widened(self.dtype)

    def require(self, holds: Any, error: type[Exception], message: str) -> None:
        self.checks.append(Check(jnp.all(holds), error, f"{self.node.target}: {message}"))


class Lowering(NamedTuple):
    function: Callable[..., Any]  # of a `Site` and the op's arguments. Its results are cast to the op's types
    kind: Kind
    takes_complex: bool
    when: Callable[..., bool] | None  # of the arguments, with a fake tensor for each tensor


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    names: str, kind: Kind = "plain", *, takes_complex: bool = False, when: Callable[..., bool] | None = None
) -> Callable[[Function], Function]:
    """A name is `op.overload`, or `op` for the default one. It is ATen's unless it starts with `prims:`."""

    def register(function: Function) -> Function:
        for name in names.split():
            space, _, op = name.rpartition(":")
            key = f"{space or 'aten'}.{op}{'' if '.' in op else '.default'}"
            LOWERINGS[key] = Lowering(function, kind, takes_complex, when)
        return function

    return register


def jax_type(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(_TYPES[dtype]))


def widened(dtype: Any) -> np.dtype[Any]:
    """PyTorch computes 16-bit floats in float32."""
    return np.dtype(np.float32 if dtype in (jnp.float16, jnp.bfloat16) else dtype)


def cast(x: Any, dtype: Any) -> jax.Array:
    """A scalar wraps round or overflows, as in C."""
    if isinstance(x, jax.Array):
        return x.astype(dtype)
    with np.errstate(all="ignore"):
        return jnp.asarray(np.asarray(x).astype(dtype))


def fake(argument: Any) -> Any:
    return torch.fx.map_arg(argument, lambda node: node.meta.get("val"))


def tensors_in(argument: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(fake(argument)) if isinstance(x, torch.Tensor)]


def lowering_of(node: Node) -> Lowering | None:
    """None if PyTorch has to run the node."""
    lowering = LOWERINGS.get(str(node.target)) if node.op == "call_function" else None
    if lowering is None or "val" not in node.meta:
        return None
    for x in tensors_in([node, *node.all_input_nodes]):
        is_plain = x.layout is torch.strided and not (x.is_conj() or x.is_neg() or x.is_nested)
        if not is_plain or x.device.type != "cpu" or x.dtype not in _TYPES:
            return None
        if x.is_complex() and not lowering.takes_complex:
            return None
    return lowering if lowering.when is None or lowering.when(*fake(node.args), **fake(node.kwargs)) else None
