"""oneDNN as a library of products and convolutions."""

from __future__ import annotations

import hashlib
import math

from jax_tenon.codegen import Convolution, Declined, KernelLibrary, LibraryKernel, MatrixProduct, Pattern
from jax_tenon_oneapi import onednn_descriptor, onednn_probe

# oneDNN takes more, but saturates narrow integers where JAX wraps them, and rounds mixed floats.
_TYPES = {
    ("float64", "float64", "float64"),
    ("float32", "float32", "float32"),
    ("float16", "float16", "float16"),
    ("float16", "float16", "float32"),
    ("bfloat16", "bfloat16", "bfloat16"),
    ("bfloat16", "bfloat16", "float32"),
    ("int8", "int8", "int32"),
}
_DPAS_TYPES = ("float16", "bfloat16")
# Some of oneDNN's kernels pass integer totals through float32.
_DEEPEST_EXACT_SUM = 2**24 // (128 * 128)
_MAX_ELEMENTS = 2**31 - 1
_MAX_SPATIAL_AXES = 3
# Below these, a kernel that fuses with its neighbours is likely to be worth more.
_MIN_MULTIPLICATIONS = 2**24
_MIN_SIDE = 16


class OneDnn(KernelLibrary):
    name = "oneDNN"

    def __init__(self, target: str, takes_all: bool) -> None:
        """Without `takes_all`, it leaves what Tenon's own kernels are meant for."""
        self._target, self._takes_all = target, takes_all

    def claim(self, pattern: Pattern) -> LibraryKernel | Declined | None:
        if not isinstance(pattern, MatrixProduct | Convolution):
            return None
        installation = onednn_probe.installation()
        if not installation.usable:
            return Declined(installation.text)
        if reason := _obstacle(pattern) or (not self._takes_all and _better_left(pattern)):
            return Declined(reason)
        symbol = "onednn_" + hashlib.blake2b(repr(pattern).encode(), digest_size=12).hexdigest()
        plan = onednn_probe.plan(self._target, onednn_descriptor.encode(pattern, symbol, 0))
        if not plan.possible:
            return Declined(plan.text, plan.temporary)
        if "ref" in plan.text and not self._takes_all:
            return Declined(f"it has only a reference kernel, {plan.text}")
        return LibraryKernel(
            onednn_descriptor.encode(pattern, symbol, plan.scratch_bytes),
            symbol,
            scratch_bytes=plan.scratch_bytes,
            reason=f"{installation.text} has the kernel {plan.text}",
        )


def _types(pattern: MatrixProduct | Convolution) -> tuple[str, str, str]:
    if isinstance(pattern, MatrixProduct):
        return pattern.left_type, pattern.right_type, pattern.result_type
    return pattern.input_type, pattern.kernel_type, pattern.result_type


def _sizes(p: MatrixProduct | Convolution) -> list[int]:
    """The elements of the operands and of the result."""
    if isinstance(p, MatrixProduct):
        return [p.batch * n for n in (p.rows * p.depth, p.depth * p.columns, p.rows * p.columns)]
    return [math.prod(shape) for shape in (p.input_shape, p.kernel_shape, p.result_shape)]


def _depth(pattern: MatrixProduct | Convolution) -> int:
    return pattern.depth if isinstance(pattern, MatrixProduct) else math.prod(pattern.kernel_shape[:-1])


def _obstacle(pattern: MatrixProduct | Convolution) -> str | None:
    """Why oneDNN cannot be trusted to give JAX's answer."""
    left, right, result = types = _types(pattern)
    if types not in _TYPES:
        return f"it does not multiply {left} by {right} into {result} as JAX does"
    if result == "int32" and _depth(pattern) > _DEEPEST_EXACT_SUM:
        return f"it may round a sum of more than {_DEEPEST_EXACT_SUM} integer products"
    if max(_sizes(pattern)) > _MAX_ELEMENTS:
        return "an array is too large for 32-bit indices"
    if isinstance(pattern, Convolution):
        if not 1 <= len(pattern.strides) <= _MAX_SPATIAL_AXES:
            return f"it takes 1 to {_MAX_SPATIAL_AXES} spatial axes"
        if max(pattern.input_dilation) > 1:
            return "its convolution does not dilate the input"
        if min(map(min, pattern.padding)) < 0:
            return "it takes no negative padding"
    return None


def _better_left(pattern: MatrixProduct | Convolution) -> str | None:
    if isinstance(pattern, MatrixProduct):
        if pattern.left_type in _DPAS_TYPES:
            return f"{pattern.left_type} products go to it only with TENON_ONEAPI_GEMM=onednn"
        if min(pattern.rows, pattern.columns, pattern.depth) < _MIN_SIDE:
            return f"a product with a side under {_MIN_SIDE} is left to fuse with its neighbours"
    if _sizes(pattern)[-1] * _depth(pattern) < _MIN_MULTIPLICATIONS:
        return "so little work is left to fuse with its neighbours"
    return None
