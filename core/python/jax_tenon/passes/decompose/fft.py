"""Fourier transforms as a few small matrix products.

The work is done on *planes*: a real array [part, position, column], whose first axis holds the real
part and, if there is one, the imaginary part. Every column is transformed. Each stage of Stockham's
algorithm multiplies by one small real matrix, and leaves the columns longer for the next.
"""

from __future__ import annotations

import math

import numpy as np

from jax_tenon.graph import array as xp
from jax_tenon.graph.ir import Value
from jax_tenon.graph.ops import DotAxes, Op
from jax_tenon.passes.decompose.table import decomposes

_RADIX = 16  # a stage costs its radix in multiplications for each element
_LARGEST_PRIME_RADIX = 61
_LARGEST_TWIDDLE_TABLE = 1 << 16


@decomposes(Op.FFT)
def fft(value: Value) -> Value:
    (x,) = value.operands
    kind, lengths = value.attribute
    if not x.size or not value.size:
        return xp.full(value.shape, 0, value.dtype)
    sign = 1 if kind in ("IFFT", "IRFFT") else -1
    planes = xp.stack([xp.real(x), xp.imag(x)], 0) if x.dtype.is_complex else xp.along(x, 0, None)
    last = x.rank
    axes = range(last - len(lengths) + 1, last + 1)
    # The axis that is real on one side is transformed nearest to that side.
    for axis in axes if kind == "IRFFT" else reversed(axes):
        gives_real = kind == "IRFFT" and axis == last
        if gives_real:
            planes = _one_sided(planes, lengths[-1])
        moved = xp.move_axis(planes, axis, 1)
        count = value.shape[axis - 1]
        done = _transform(xp.flatten(moved, 2, moved.rank), sign, 1 if gives_real else 2, count)
        planes = xp.move_axis(xp.reshape(done, (*done.shape[:2], *moved.shape[2:])), 1, axis)
    if sign > 0:
        planes /= math.prod(lengths)
    real = xp.along(planes, 0, 0)
    return xp.make_complex(real, xp.along(planes, 0, 1)) if value.dtype.is_complex else real


def _one_sided(half: Value, length: int) -> Value:
    """A whole spectrum whose transform has the real part that the symmetric spectrum's has."""
    position, part = xp.iota(half.shape, -1), xp.iota(half.shape, 0)
    own_mirror = position.eq(0) | position.eq(length // 2 if length % 2 == 0 else 0)
    weighted = xp.where(own_mirror, xp.where(part.eq(0), half, 0), half + half)
    return xp.pad_along(weighted, 0, -1, 0, length - half.shape[-1])


def _transform(planes: Value, sign: int, parts: int, count: int) -> Value:
    """The first `parts` parts of the first `count` frequencies."""
    _, length, columns = planes.shape
    radices = _radices(length)
    if radices is None:
        return xp.along(_bluestein(planes, sign, count), 0, slice(parts))
    finished = length // radices[-1]
    for stage, radix in enumerate(radices[:-1]):
        _, length, width = planes.shape
        rest = length // radix
        mixed = _mix(xp.reshape(planes, (planes.shape[0], radix, rest * width)), sign, 2, radix)
        turned = _twiddle(xp.reshape(mixed, (2, radix, rest, width)), sign, radices[stage + 1 :])
        planes = xp.reshape(xp.transpose(turned, (0, 2, 1, 3)), (2, rest, radix * width))
    rows = -(-count // finished)
    result = xp.reshape(_mix(planes, sign, parts, rows), (parts, rows * finished, columns))
    return xp.along(result, 1, slice(count))


def _radices(length: int) -> list[int] | None:
    """Few factors of similar size, or None if a prime is too large to be a radix."""
    primes, rest = [], length
    for prime in range(2, _LARGEST_PRIME_RADIX + 1):
        while rest % prime == 0:
            primes.append(prime)
            rest //= prime
    if rest > 1:
        return None
    if length <= 2 * _RADIX:
        return [length]
    for stages in range(1, len(primes)):
        radices = [1] * stages
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if all(radix <= _RADIX or radix in primes for radix in radices):
            return sorted(radices, reverse=True)
    return primes[::-1]


def _roots(steps: np.ndarray, length: int) -> np.ndarray:
    """exp(2 pi i steps / length). Whole quarter turns are taken out first, which keeps them exact."""
    quarters = (8 * steps + length) // (2 * length)
    angle = (4 * steps - quarters * length) * (np.pi / (2 * length))
    roots: np.ndarray = np.exp(1j * angle) * np.array([1, 1j, -1, -1j])[quarters % 4]
    return roots


def _mix(planes: Value, sign: int, parts: int, rows: int) -> Value:
    """A direct transform: the product with the first rows of the Fourier matrix, in real form."""
    given, radix, width = planes.shape
    roots = _roots(sign * np.outer(np.arange(rows), np.arange(radix)), radix)
    matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])[: parts * rows, : given * radix]
    product = xp.dot(xp.constant(matrix, planes.dtype), xp.flatten(planes, 0, 2), DotAxes((), ((1, 0),)))
    return xp.reshape(product, (parts, rows, width))


def _twiddle(planes: Value, sign: int, later_radices: list[int]) -> Value:
    _, radix, rest, width = planes.shape

    def table(positions: np.ndarray) -> np.ndarray:
        return _roots(sign * np.outer(np.arange(radix), positions), radix * rest)

    if radix * rest <= _LARGEST_TWIDDLE_TABLE:
        return _times(planes, table(np.arange(rest))[..., None])
    # Two tables of about the square root of the size, for the high and the low digits of a position.
    low = math.prod(later_radices[len(later_radices) // 2 :])
    digits = xp.reshape(planes, (2, radix, rest // low, low, width))
    digits = _times(digits, table(np.arange(0, rest, low))[:, :, None, None])
    return xp.reshape(_times(digits, table(np.arange(low))[:, None, :, None]), planes.shape)


def _times(planes: Value, factors: np.ndarray) -> Value:
    """Multiplies by complex constants, which broadcast against one part."""
    if planes.shape[0] == 1:
        return planes * xp.constant(np.stack([factors.real, factors.imag]), planes.dtype)
    swapped = xp.along(planes, 0, slice(None, None, -1))
    crossed = swapped * xp.constant(np.stack([-factors.imag, factors.imag]), planes.dtype)
    return xp.elementwise(Op.MUL_ADD, planes, xp.constant(factors.real, planes.dtype), crossed)


def _bluestein(planes: Value, sign: int, count: int) -> Value:
    """The transform as a convolution with a chirp, which may be padded to a convenient length."""
    length = planes.shape[1]
    needed = length + count - 1
    padded = min(odd << (-(-needed // odd) - 1).bit_length() for odd in (1, 3, 5, 7))
    chirp = _roots(sign * (np.arange(length, dtype=np.int64) ** 2 % (2 * length)), 2 * length)
    lags = np.arange(1 - length, count)
    kernel = np.zeros(padded, complex)
    kernel[lags] = chirp[abs(lags)].conj()
    signal = xp.pad_along(_times(planes, chirp[:, None]), 0, 1, 0, padded - length)
    spectrum = _times(_transform(signal, -1, 2, padded), np.fft.fft(kernel)[:, None] / padded)
    return _times(_transform(spectrum, 1, 2, count), chirp[:count, None])
