"""A run of nodes that is compiled as one JAX program, once for each set of shapes, layouts and sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node

from jax_tenon import _core
from jax_tenon.api.errors import TenonError
from jax_tenon.torch_bridge.lowerings import LOWERINGS
from jax_tenon.torch_bridge.tensors import Order, adopt, memory_order, share
from jax_tenon.torch_bridge.tracing import is_scalar, trace


def default_device() -> Any:
    device = jax.local_devices()[0]
    if "tenon" not in device.client.platform_version:
        raise TenonError(
            f"JAX's default device, {device}, is not Tenon's, so PyTorch cannot run on it. "
            "Unset JAX_PLATFORMS, or run `tenon doctor`."
        )
    return device


@contextmanager
def _lending() -> Iterator[None]:
    """A queued call would copy the tensors, since PyTorch could change them meanwhile."""
    before = _core.set_lending(True)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _core.set_lending(before)


class Segment:
    """`inputs` are tensors and scalars. `outputs` are tensors that are no views."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._nodes, self._inputs, self._outputs = nodes, inputs, outputs
        self._orders = [memory_order(x.meta["val"]) for x in outputs]
        members = set(nodes)
        # Another scalar may be a size, so each of its values needs a program.
        self._is_static = [
            is_scalar(x) and not all(map(_is_elementwise, members & x.users.keys())) for x in inputs
        ]
        self._errors: list[tuple[type[Exception], str]] = []  # of the checks in every program
        self._device = default_device()
        self._host = self._device if self._device.platform == "cpu" else jax.local_devices(backend="cpu")[0]
        self._program = jax.jit(self.torch_graph, static_argnums=0)

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        with _lending():
            copies, arrays, layouts = [], [], list[Any]()
            for x, is_static in zip(arguments, self._is_static, strict=True):
                if not isinstance(x, torch.Tensor):
                    layouts.append((x, repr(x)) if is_static else None)  # 0.0 equals -0.0
                    arrays.append(None if is_static else x)
                    continue
                shared = share(x, self._host)
                if shared is None:
                    copies.append(x.clone(memory_format=torch.contiguous_format))
                    shared = share(copies[-1], self._host)
                    assert shared is not None
                layouts.append(shared.order)
                arrays.append(shared.array)
            results, failure = self._call(tuple(layouts), arrays)
            if failure is not None and (number := int(failure)) >= 0:
                error, message = self._errors[number]
                raise error(message)
            return list(map(adopt, results, self._orders))

    def _call(self, layouts: tuple[Any, ...], arrays: list[Any]) -> Any:
        with jax.default_device(self._device):
            if self._device is self._host:
                return jax.block_until_ready(self._program(layouts, arrays))
            results = self._program(layouts, jax.device_put(arrays, self._device))
            return jax.block_until_ready(jax.device_put(results, self._host))

    def torch_graph(self, layouts: tuple[Any, ...], arrays: list[Any]) -> tuple[list[jax.Array], Any]:
        """Returns the outputs, and the number of the first check that failed."""
        values = {}
        for node, layout, x in zip(self._inputs, layouts, arrays, strict=True):
            values[node] = layout[0] if x is None else x if layout is None else _in_logical_order(x, layout)
        failure = None
        for holds, error, message in reversed(trace(self._nodes, values)):
            self._errors.append((error, message))
            failure = jnp.where(
                holds, np.int32(-1) if failure is None else failure, np.int32(len(self._errors) - 1)
            )
        # Without the copy, JAX would hand back an argument that is also a result.
        pairs = zip(self._outputs, self._orders, strict=True)
        return [jnp.copy(jnp.transpose(values[x], order)) for x, order in pairs], failure


def _is_elementwise(node: Node) -> bool:
    lowering = LOWERINGS.get(str(node.target))
    return lowering is not None and lowering.kind == "elementwise"


def _in_logical_order(x: jax.Array, order: Order) -> jax.Array:
    return jnp.transpose(x, np.argsort(order).tolist())
