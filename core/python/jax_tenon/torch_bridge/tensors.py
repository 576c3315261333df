"""Shares memory between tensors and JAX arrays. An array has its axes in the order in which they lie."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jax_tenon.torch_bridge.lowerings import jax_type

_CACHED_ADDRESSES = 1 << 14
_UNKNOWN_SIZE = 1 << 10

Order = tuple[int, ...]  # a tensor's axes, outermost in memory first


class Shared(NamedTuple):
    """It does not own its memory, so it may be read only while a tensor at that address is alive."""

    array: jax.Array
    order: Order


def _order(strides: Sequence[int]) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda d: -strides[d]))


def _dense_strides(shape: Sequence[int], order: Order) -> list[int]:
    strides, step = [0] * len(shape), 1
    for d in reversed(order):
        strides[d], step = step, step * max(shape[d], 1)
    return strides


def share(x: torch.Tensor, device: Any) -> Shared | None:
    """None if it has gaps or overlaps, or is misaligned."""
    return _share(x.data_ptr(), x.shape, x.stride(), x.dtype, device)


@lru_cache(_CACHED_ADDRESSES)
def _share(address: int, shape: torch.Size, strides: Order, dtype: torch.dtype, device: Any) -> Shared | None:
    """An import takes tens of microseconds for each of hundreds of weights. The cache keeps none alive."""
    plain, count = tuple(range(len(shape))), math.prod(shape)
    if count == 0:
        return Shared(jax.device_put(np.zeros(shape, jax_type(dtype)), device), plain)
    for order in plain, _order(strides):
        if all(
            n == 1 or a == b for n, a, b in zip(shape, strides, _dense_strides(shape, order), strict=True)
        ):
            memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
            alias = torch.frombuffer(memory, dtype=dtype).view([shape[d] for d in order])
            array = jax.dlpack.from_dlpack(alias, device)
            return Shared(array, order) if array.unsafe_buffer_pointer() == address else None
    return None


def memory_order(example: torch.Tensor) -> Order:
    """Of a fake tensor, whose strides may be symbolic."""

    def estimate(n: Any) -> int:
        if isinstance(n, int):
            return n
        unknown = dict.fromkeys(n.node.expr.free_symbols, _UNKNOWN_SIZE)
        return int(n.node.expr.xreplace(unknown) if n.node.hint is None else n.node.hint)

    return _order([estimate(n) for n in example.stride()])


def adopt(array: jax.Array, order: Order) -> torch.Tensor:
    """A tensor that takes the array's memory over. To autograd it is no view."""
    x = torch.from_dlpack(array.__dlpack__())
    if list(order) == sorted(order):
        return x
    shape = [x.shape[order.index(d)] for d in range(len(order))]
    return x.as_strided_(shape, _dense_strides(shape, order))
