"""Evaluates nodes of an FX graph on JAX values."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import jax
import torch
from torch.fx import Node

from jax_tenon.torch_bridge.lowerings import LOWERINGS, Check, Site, jax_type

_SIZES: dict[Any, Any] = {
    torch.ops.aten.sym_size.int: lambda x, dim: x.shape[dim],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}
_SCALARS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool


def is_scalar(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _SCALARS)


def is_size_arithmetic(node: Node) -> bool:
    """Whether it is a size, or a Python function of scalars, and so known when shapes are."""
    if node.op != "call_function" or not is_scalar(node):
        return False
    is_python = not isinstance(node.target, torch._ops.OperatorBase) and all(
        map(is_scalar, node.all_input_nodes)
    )
    return is_python or node.target in _SIZES


def trace(nodes: Iterable[Node], values: dict[Node, Any]) -> list[Check]:
    """Adds each node's value to `values`, which has those of their inputs."""
    checks: list[Check] = []
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for node in nodes:
            arguments, options = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target is operator.getitem or is_size_arithmetic(node):
                values[node] = (_SIZES.get(node.target) or node.target)(*arguments, **options)
                continue
            with jax.named_scope(node.name):
                result = LOWERINGS[str(node.target)].function(Site(node, checks), *arguments, **options)
                values[node] = _like(result, node.meta["val"], node)
    return checks


def _like(result: Any, example: Any, node: Node) -> Any:
    if isinstance(example, tuple | list):
        return [_like(x, y, node) for x, y in zip(result, example, strict=True)]
    if example is None:
        return None
    pairs = zip(result.shape, example.shape, strict=False)
    if result.ndim != example.dim() or any(isinstance(wanted, int) and n != wanted for n, wanted in pairs):
        raise AssertionError(f"Tenon's {node.target} gave the shape {result.shape}, not {example.shape}")
    return result.astype(jax_type(example.dtype))
