"""Awkward operands, and an exact comparison."""

import numpy as np

from jax_tenon.compiler.graph.types import BOOL, F32, F64


def every_value(dtype):
    return np.arange(1 << dtype.bits, dtype=f"u{dtype.size}").view(dtype.numpy)


def special_floats(dtype):
    info = np.finfo(dtype.numpy)
    sizes = [
        0,
        info.tiny,
        info.tiny * 1.5,
        info.eps,
        0.25,
        0.5,
        1 - info.epsneg,
        1,
        1 + info.eps,
        1.5,
        2,
        2.5,
    ]
    sizes += [3, 1000, 1 / info.eps - 0.5, 1 / info.eps + 1, 1e30, info.max / 1.5, info.max, np.inf, np.nan]
    return np.array(sizes + [-size for size in sizes], dtype.numpy)


def special_integers(dtype):
    near = {sign * (1 << n) + d for n in (0, 2, dtype.bits // 2) for sign in (1, -1) for d in (-1, 0, 1)}
    lowest, highest = dtype.limits
    near |= {lowest, lowest + 1, highest - 1, highest, highest // 2 + 1, dtype.bits - 1, dtype.bits}
    return np.array(sorted({dtype.wrap(n) for n in near}), dtype.numpy)


def flushed(x):
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def values(dtype, count=500, seed=0):
    """Every value of a type of up to 16 bits. Otherwise special ones, then random ones of all sizes."""
    if dtype is BOOL or dtype.bits <= 16:
        return every_value(dtype)
    random = np.random.default_rng(seed)
    noise = random.integers(0, 256, count * dtype.size, np.uint8).view(dtype.numpy)
    if dtype in (F32, F64):
        moderate = random.normal(size=count) * 2 ** random.uniform(-8, 30, count)
        return np.concatenate([special_floats(dtype), flushed(noise), moderate.astype(dtype.numpy)])
    shorter = noise >> random.integers(0, dtype.bits, count).astype(dtype.numpy)
    return np.concatenate([special_integers(dtype), noise, shorter])


def all_pairs(a, b):
    return np.repeat(a, len(b)), np.tile(b, len(a))


def assert_same(got, expected, what, *operands):
    """The same bits, except that one NaN is as good as another."""
    assert got.dtype == expected.dtype, what
    bits = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (got.view(bits) != expected.view(bits)) & ~((got != got) & (expected != expected))
    shown = [x[wrong][:4] for x in operands]
    assert not wrong.any(), f"{what} of {shown} is {got[wrong][:4]}, not {expected[wrong][:4]}"
