"""Ops on each element. Operands are first cast to the type that PyTorch computes in."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.scipy import special

from jax_tenon.torch_bridge.lowerings.table import Site, cast, fake, jax_type, lowers

elementwise = partial(lowers, kind="elementwise")


def _in_result_type(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda site, *operands: function(*(cast(x, site.wide) for x in operands))


def _in_common_type(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(site: Site, *operands: Any) -> Any:
        examples = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        dtype = jax_type(torch.result_type(*(examples.get(type(x), x) for x in fake(site.node.args))))
        return function(*(cast(x, dtype) for x in operands))

    return lower


def _as_they_are(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: function(*operands)


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


_SAME_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh cos cosh exp2 expm1 hypot log log10 log1p log2 sin sinh sqrt tan
    tanh maximum minimum fmax fmin bitwise_not
"""
_IN_RESULT_TYPE: dict[str, Callable[..., Any]] = {name: getattr(jnp, name) for name in _SAME_IN_NUMPY.split()}
_IN_RESULT_TYPE |= {name: _rounding(getattr(jnp, name)) for name in ("ceil", "floor", "round", "trunc")}
_IN_RESULT_TYPE |= {
    f"bitwise_{name}.Tensor bitwise_{name}.Scalar": getattr(jnp, f"bitwise_{name}")
    for name in ("and", "or", "xor")
}
_IN_RESULT_TYPE |= {
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": jnp.left_shift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": jnp.right_shift,
    "__lshift__.Tensor __lshift__.Scalar": jnp.left_shift,
    "__rshift__.Tensor __rshift__.Scalar": jnp.right_shift,
    "copysign.Tensor copysign.Scalar": jnp.copysign,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": special.erfinv,
    "lgamma": lax.lgamma,
    "relu": lambda x: jnp.maximum(x, cast(0, x.dtype)),
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "sign": lambda x: x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
}
for _names, _function in _IN_RESULT_TYPE.items():
    elementwise(_names)(_in_result_type(_function))

_OF_COMPLEX_TOO: dict[str, Callable[..., Any]] = {
    "div.Tensor div.Scalar": jnp.divide,
    "exp": jnp.exp,
    "mul.Tensor mul.Scalar": jnp.multiply,
    "neg": jnp.negative,
    "reciprocal": jnp.reciprocal,
}
for _names, _function in _OF_COMPLEX_TOO.items():
    elementwise(_names, takes_complex=True)(_in_result_type(_function))

for _name in "eq", "ne", "lt", "le", "gt", "ge":
    elementwise(f"{_name}.Tensor {_name}.Scalar")(_in_common_type(getattr(operator, _name)))

for _name in "logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "signbit":
    elementwise(_name)(_as_they_are(getattr(jnp, _name)))
elementwise("abs", takes_complex=True)(_as_they_are(jnp.abs))
elementwise("complex", takes_complex=True)(
    _as_they_are(lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)))
)


@elementwise("polar", takes_complex=True)
def polar(_: Site, length: Array, angle: Array) -> Array:
    return lax.complex(length * jnp.cos(angle), length * jnp.sin(angle))


def _scaled(site: Site, x: Any, alpha: Any) -> Array:
    x = cast(x, site.wide)
    return x if isinstance(alpha, int | float) and alpha == 1 else jnp.multiply(x, cast(alpha, site.wide))


@elementwise("add.Tensor add.Scalar", takes_complex=True)
def add(site: Site, x: Any, y: Any, alpha: Any = 1) -> Array:
    return jnp.add(cast(x, site.wide), _scaled(site, y, alpha))


@elementwise("sub.Tensor sub.Scalar", takes_complex=True)
def subtract(site: Site, x: Any, y: Any, alpha: Any = 1) -> Array:
    return jnp.subtract(cast(x, site.wide), _scaled(site, y, alpha))


def _division_operands(site: Site, x: Any, y: Any) -> tuple[Array, Array]:
    if jnp.issubdtype(site.dtype, jnp.integer) and not (isinstance(y, int) and y):
        site.require(y != 0, RuntimeError, "ZeroDivisionError")
    x, y = jnp.broadcast_arrays(cast(x, site.wide), cast(y, site.wide))
    return x, y


@elementwise("div.Tensor_mode div.Scalar_mode")
def divide(site: Site, x: Any, y: Any, *, rounding_mode: str | None) -> Array:
    x, y = _division_operands(site, x, y)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if rounding_mode == "floor":
        return jnp.where(y == 0, x / y, x // y) if is_float else jnp.floor_divide(x, y)
    return jnp.trunc((x / y).astype(site.dtype)) if rounding_mode and is_float else lax.div(x, y)


@elementwise("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(site: Site, x: Any, y: Any) -> Array:
    return jnp.remainder(*_division_operands(site, x, y))


@elementwise("fmod.Tensor fmod.Scalar")
def fmod(site: Site, x: Any, y: Any) -> Array:
    return lax.rem(*_division_operands(site, x, y))


def _is_real_power(x: Any, y: Any) -> bool:
    """An integer to a negative power has rules of its own."""
    is_float = any(
        isinstance(z, float) or (isinstance(z, torch.Tensor) and z.is_floating_point()) for z in (x, y)
    )
    return is_float or (type(y) is int and y >= 0 and x.dtype != torch.bool)


@elementwise("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", when=_is_real_power)
def power(site: Site, x: Any, y: Any) -> Array:
    x = cast(x, site.wide)
    if isinstance(y, int | float):
        if y in (-2, -1, 0, 1, 2, 3) or jnp.issubdtype(site.dtype, jnp.integer):
            return lax.integer_pow(x, int(y))
        if abs(y) == 0.5:
            return lax.sqrt(x) if y > 0 else lax.rsqrt(x)
    return jnp.power(x, cast(y, site.wide))


@elementwise("clamp clamp.Tensor")
def clamp(site: Site, x: Array, min: Any = None, max: Any = None) -> Array:
    x = cast(x, site.dtype)
    x = x if min is None else jnp.maximum(x, cast(min, site.dtype))
    return x if max is None else jnp.minimum(x, cast(max, site.dtype))


@elementwise("hardtanh")
def hardtanh(site: Site, x: Array, min_val: Any = -1, max_val: Any = 1) -> Array:
    return clamp(site, x, min_val, max_val)


@elementwise("leaky_relu")
def leaky_relu(site: Site, x: Array, negative_slope: Any = 0.01) -> Array:
    return jnp.where(x > 0, cast(x, site.wide), _scaled(site, x, negative_slope))


@elementwise("gelu")
def gelu(site: Site, x: Array, *, approximate: str = "none") -> Array:
    return jax.nn.gelu(cast(x, site.wide), approximate=approximate == "tanh")


@elementwise("where.self", takes_complex=True)
def where(site: Site, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, cast(x, site.dtype), cast(y, site.dtype))


@lowers("_to_copy clone lift_fresh_copy prims:convert_element_type", takes_complex=True)
def convert(site: Site, x: Array, *_: Any, **__: Any) -> Array:
    if site.dtype == bool:
        return x != cast(0, x.dtype)
    if jnp.iscomplexobj(x) and not jnp.issubdtype(site.dtype, jnp.complexfloating):
        x = x.real
    # Processors convert a float to a wide integer, which then wraps round.
    is_narrowed = jnp.issubdtype(x.dtype, jnp.floating) and site.dtype in (jnp.uint8, jnp.int8, jnp.int16)
    return (x.astype(jnp.int32) if is_narrowed else x).astype(site.dtype)


@lowers("copy", takes_complex=True)
def copy(site: Site, x: Array, source: Any, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(convert(site, jnp.asarray(source)), x.shape)
