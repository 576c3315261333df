"""The ONNX operators of a feed-forward network, in JAX. Each takes its attributes by their ONNX names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from onnx import TensorProto

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = alpha * jnp.matmul(a.T if transA else a, b.T if transB else b)
    return product if c is None else product + beta * c


def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    scaled = centred / jnp.sqrt(jnp.mean(centred**2, axes, keepdims=True) + epsilon) * scale
    return scaled if bias is None else scaled + bias


def slice_(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        index[n if axes is None else int(axes[n])] = slice(start, end, 1 if steps is None else int(steps[n]))
    return x[tuple(index)]


def split(x: Array, sizes: Array | None = None, *, axis: int = 0, num_outputs: int = 1) -> list[Array]:
    return jnp.split(x, num_outputs if sizes is None else np.cumsum(sizes.tolist())[:-1].tolist(), axis)


def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape([size if size or allowzero else x.shape[n] for n, size in enumerate(shape.tolist())])


def cast(x: Array, *, to: int, saturate: int = 1) -> Array:
    if to not in FLOAT_TYPES:
        raise ValueError(f"a cast to {TensorProto.DataType.Name(to)} has no useful derivative")
    return x.astype(np.float64)


def constant(**attribute: Any) -> Any:
    (value,) = attribute.values()
    return np.asarray(value)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": jnp.add,
    "Cast": cast,
    "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "Constant": constant,
    "Cos": jnp.cos,
    "Div": jnp.divide,
    "Elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "Erf": jax.lax.erf,
    "Exp": jnp.exp,
    "Flatten": lambda x, axis=1: x.reshape(int(np.prod(x.shape[:axis])), -1),
    "Gather": lambda x, indices, axis=0: jnp.take(x, indices, axis),
    "Gelu": lambda x, approximate=b"none": jax.nn.gelu(x, approximate == b"tanh"),
    "Gemm": gemm,
    "Identity": lambda x: x,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "Log": jnp.log,
    "MatMul": jnp.matmul,
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Pow": jnp.power,
    "Relu": jax.nn.relu,
    "Reshape": reshape,
    "Sigmoid": jax.nn.sigmoid,
    "Sin": jnp.sin,
    "Slice": slice_,
    "Softplus": jax.nn.softplus,
    "Split": split,
    "Sqrt": jnp.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes.tolist())),
    "Sub": jnp.subtract,
    "Tanh": jnp.tanh,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, axes.tolist()),
}
KINKED = {"LeakyRelu", "Relu"}
