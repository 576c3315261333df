"""Turns a PyTorch module into a pure JAX function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from jax_tenon.api.errors import TenonError
from jax_tenon.torch_bridge.decompositions import decompositions, is_decomposed
from jax_tenon.torch_bridge.lowerings import jax_type, lowering_of
from jax_tenon.torch_bridge.tracing import is_size_arithmetic, trace

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}  # of a result's largest element
_TOLERANCE = 1e-3


def to_jax(
    module: torch.nn.Module, *args: Any, **kwargs: Any
) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """Returns `function, weights`, where `function(weights, *args, **kwargs)` computes what the module does.

    The function takes arrays of the examples' shapes. It is checked against the module on the examples.
    """
    composites = {op: f for op, f in torch.export.default_decompositions().items() if is_decomposed(op)}
    with torch.no_grad():
        exported = torch.export.export(module, args, kwargs).run_decompositions(composites | decompositions())
    nodes = _lowered_nodes(exported)
    placeholders = exported.graph.find_nodes(op="placeholder")
    specs = list(zip(placeholders, exported.graph_signature.input_specs, strict=True))
    inputs = [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]
    names = {
        node: spec.target for node, spec in specs if spec.kind is not InputKind.USER_INPUT and node.users
    }
    state = {**exported.state_dict, **exported.constants}
    keywords = list(kwargs)

    def function(weights: Mapping[str, jax.Array], *args: Any, **kwargs: Any) -> Any:
        if set(kwargs) != set(keywords):
            raise TypeError(f"The function was made for the keywords {keywords}, but got {list(kwargs)}.")
        leaves = pytree.tree_leaves((args, {name: kwargs[name] for name in keywords}))
        if len(leaves) != len(inputs):
            raise TypeError(f"The function was made for {len(inputs)} inputs, but got {len(leaves)}.")
        values = {node: _argument(node, x) for node, x in zip(inputs, leaves, strict=True)}
        values |= {node: _argument(node, weights[name]) for node, name in names.items()}
        trace(nodes, values)
        results = torch.fx.map_arg(exported.graph.output_node().args[0], values.__getitem__)
        return _containers(exported.call_spec.out_spec, iter(results))

    weights = {name: _array(state[name]) for name in names.values()}
    with torch.no_grad():
        expected = _containers(exported.call_spec.out_spec, iter(pytree.tree_leaves(module(*args, **kwargs))))
    args, kwargs = pytree.tree_map_only(torch.Tensor, _array, (args, kwargs))
    found = jax.jit(lambda weights: function(weights, *args, **kwargs))(weights)
    jax.tree.map_with_path(_compare, expected, found)
    return function, weights


def _lowered_nodes(exported: Any) -> list[Node]:
    changed = [
        x.target for x in exported.graph_signature.output_specs if x.kind is not OutputKind.USER_OUTPUT
    ]
    if changed:
        raise TenonError(f"A JAX function cannot change {', '.join(changed)} in place. Call `eval()` first.")
    calls = [x for x in exported.graph.nodes if x.op == "call_function" and x.users]
    missing = (
        x for x in calls if not (x.target is operator.getitem or is_size_arithmetic(x) or lowering_of(x))
    )
    if names := sorted({str(x.target) for x in missing}):
        raise TenonError(f"These ops have no form in JAX: {', '.join(names)}.")
    return calls


def _array(x: torch.Tensor) -> jax.Array:
    widened = x.detach().float() if x.dtype is torch.bfloat16 else x.detach()  # NumPy lacks the type
    return jnp.array(widened.numpy(), jax_type(x.dtype))


def _argument(node: Node, x: Any) -> Any:
    example = node.meta["val"]
    if not isinstance(example, torch.Tensor):
        if isinstance(x, jax.Array) or x != example:
            raise ValueError(f"The function was made for {node.name} = {example!r}, which must be static.")
        return x
    if np.shape(x) != example.shape:
        raise ValueError(
            f"The function was made for {node.name} of {tuple(example.shape)}, not {np.shape(x)}."
        )
    return jnp.asarray(x, jax_type(example.dtype))


def _containers(spec: Any, leaves: Iterator[Any]) -> Any:
    """A library's own classes of results become dicts and tuples, which JAX knows."""
    if spec.is_leaf():
        return next(leaves)
    children = [_containers(child, leaves) for child in spec.children()]
    if issubclass(spec.type, Mapping):
        return dict(zip(spec.context, children, strict=True))
    return children if spec.type is list else tuple(children)


def _compare(path: Any, expected: Any, found: Any) -> None:
    if isinstance(expected, torch.Tensor):
        wanted, got = (np.asarray(x).astype(np.complex128) for x in (_array(expected), found))
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) * (
            expected.is_floating_point() or expected.is_complex()
        )
        if not np.allclose(
            got, wanted, 0, _TOLERANCES.get(expected.dtype, _TOLERANCE) * scale, equal_nan=True
        ):
            raise TenonError(
                f"The JAX function's result{jax.tree_util.keystr(path)} differs from the module's by "
                f"{np.abs(got - wanted).max():.3g}. If it needs 64 bits, set `jax_enable_x64`."
            )
