"""Square products of 16-bit floats, which an accelerator runs on its matrix units."""

import functools

import jax.numpy as jnp

from tasks import matrices


def product(dtype, side, k):
    operands = matrices.operands(max(1, round(side * k ** (1 / 3))))
    multiply = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    return multiply, tuple(operand.astype(dtype) for operand in operands)


WORKLOADS = {
    f"gemm/{dtype.__name__}_{side}": functools.partial(product, dtype, side)
    for dtype in (jnp.float16, jnp.bfloat16)
    for side in (1024, 1531, 4096)
}


def reseed():
    """The operands have seeds of their own."""
