"""Fourier transforms as elementwise butterflies, which suit CPUs better than matmuls.

Stockham's algorithm keeps an array [outer, rest, inner]. Each stage takes a factor off `rest` and puts
a digit of the frequency on `inner`, so every stage but the first reads and writes long runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Operand, Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rewrite import RuleTable
from jax_tenon.compiler.transforms.complex_numbers.pair import Pair
from jax_tenon.compiler.transforms.decompose.fft import chirp_and_filter, needs_chirp, roots_of_unity

BUTTERFLIES = RuleTable()

# Not 8: its sixteen rows in and sixteen out, a power of two apart, evict each other from L1.
_RADICES = (4, 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
_SHORTEST_ODD_REAL = 33  # the portable form does a shorter one as one real matmul
_LONGEST = 1 << 16  # the twiddle factors take as much memory as one signal
_MIN_SIZE = 4096  # below this, the portable form compiles sooner


def _twiddled(z: Pair, re: Operand, im: Operand) -> Pair:
    real = a.elementwise(Op.MUL_ADD, z.im, -im, z.re * re)
    return Pair(real, a.elementwise(Op.MUL_ADD, z.re, im, z.im * re))


def _plus_i(z: Pair, w: Pair, sign: int) -> Pair:
    """z + sign * i * w"""
    return Pair(z.re - w.im, z.im + w.re) if sign > 0 else Pair(z.re + w.im, z.im - w.re)


@BUTTERFLIES.on(Op.FFT)
def fft_by_butterflies(value: Value) -> Value | None:
    """fft(x)  ->  radix butterflies, if the signal is large enough and its lengths suit them."""
    (x,), (kind, lengths) = value.operands, value.transform
    is_real = kind in ("RFFT", "IRFFT")
    last = lengths[-1]
    if is_real and last % 2 == 0:
        last //= 2
    elif is_real and last < _SHORTEST_ODD_REAL:
        return None
    if x.size < _MIN_SIZE or not all(map(_suits_butterflies, (*lengths[:-1], last))):
        return None
    sign = 1 if kind in ("IFFT", "IRFFT") else -1
    z = _real_to_spectrum(x) if kind == "RFFT" else Pair(a.real(x), a.imag(x))
    for axis in range(x.rank - len(lengths), x.rank - is_real)[::-1]:
        z = _transform(z, axis, sign)
    scale = 1 / math.prod(lengths)
    if kind == "IRFFT":
        return _spectrum_to_real(z, lengths[-1]) * scale
    return a.make_complex(*(z.scaled(scale) if sign > 0 else z))


def _suits_butterflies(length: int) -> bool:
    """A prime of middling size does better as a small matmul."""
    return length > 1 and (bool(_radices(length)) or (length <= _LONGEST // 2 and needs_chirp(length)))


def _radices(length: int) -> list[int]:
    radices = []
    for radix in _RADICES if length <= _LONGEST else ():
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if length == 1 else []


def _transform(z: Pair, axis: int, sign: int) -> Pair:
    shape = z.re.shape
    if not _radices(shape[axis]):
        return _bluestein(z, axis, sign)
    outer, rest, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    for radix in _radices(rest):
        rest //= radix
        digits = [a.reshape(part, (outer, radix, rest, inner)) for part in z]
        outputs = _butterfly([Pair(*(a.along(part, 1, r) for part in digits)) for r in range(radix)], sign)
        if rest > 1:
            twiddles = _unit_circle(sign * np.outer(np.arange(radix), np.arange(rest)), radix * rest, z.re)
            for k in range(1, radix):
                outputs[k] = _twiddled(outputs[k], *(a.at(w, k, slice(None), None) for w in twiddles))
        # One array for both parts, so that one loop computes the whole butterfly.
        inner *= radix
        parts = [y.re for y in outputs] + [y.im for y in outputs]
        both = a.reshape(a.stack(parts, 2), (outer, rest, 2, inner))
        z = Pair(a.along(both, 2, 0), a.along(both, 2, 1))
    return Pair(*(a.reshape(part, shape) for part in z))


def _bluestein(z: Pair, axis: int, sign: int) -> Pair:
    length, inner = z.re.shape[axis], (1,) * (z.re.rank - 1 - axis)
    chirp, weights = chirp_and_filter(length, length, sign)

    def times(z: Pair, factors: np.ndarray) -> Pair:
        return _twiddled(
            z, *(a.constant(x.reshape(-1, *inner), z.re.dtype) for x in (factors.real, factors.imag))
        )

    signal = Pair(*(a.pad_along(part, 0, axis, 0, len(weights) - length) for part in times(z, chirp)))
    convolved = _transform(times(_transform(signal, axis, -1), weights), axis, 1)
    return times(Pair(*(a.along(part, axis, slice(length)) for part in convolved)), chirp)


def _unit_circle(steps: np.ndarray, length: int, like: Value) -> tuple[Value, Value]:
    points = roots_of_unity(steps, length)
    return a.constant(points.real, like.dtype), a.constant(points.imag, like.dtype)


def _butterfly(x: Sequence[Pair], sign: int) -> list[Pair]:
    if len(x) % 2:
        return _odd_butterfly(x, sign)
    if len(x) == 2:
        return [x[0] + x[1], x[0] - x[1]]
    (even0, even1), (odd0, odd1) = _butterfly(x[::2], sign), _butterfly(x[1::2], sign)
    return [even0 + odd0, _plus_i(even1, odd1, sign), even0 - odd0, _plus_i(even1, odd1, -sign)]


def _odd_butterfly(x: Sequence[Pair], sign: int) -> list[Pair]:
    """Frequencies k and n - k share their cosine terms, and their sine terms but for the sign."""
    n, half = len(x), range(1, len(x) // 2 + 1)
    roots = roots_of_unity(np.arange(n), n).tolist()
    y = [x[0]] * n
    for j in half:
        y[0] += x[j] + x[n - j]
    for k in half:
        cosines, sines = x[0], (x[1] - x[n - 1]).scaled(roots[k].imag)
        for j in half:
            cosines += (x[j] + x[n - j]).scaled(roots[j * k % n].real)
            if j > 1:
                sines += (x[j] - x[n - j]).scaled(roots[j * k % n].imag)
        y[k], y[n - k] = _plus_i(cosines, sines, sign), _plus_i(cosines, sines, -sign)
    return y


def _real_to_spectrum(x: Value) -> Pair:
    """Transforms the even and the odd samples as one complex signal, and then parts them."""
    half, is_odd = divmod(x.shape[-1], 2)
    if is_odd:  # pairing two signals would halve the work, but mix their NaNs and rounding errors
        whole = _transform(Pair(x, a.full(x.shape, 0, x.dtype)), x.rank - 1, -1)
        return Pair(*(a.at(part, slice(half + 1)) for part in whole))
    z = _transform(Pair(a.at(x, slice(0, None, 2)), a.at(x, slice(1, None, 2))), x.rank - 1, -1)
    first = Pair(*(a.at(part, slice(1)) for part in z))
    ahead, mirror = (Pair(*(a.at(part, key) for part in z)) for key in (slice(1, None), slice(None, 0, -1)))
    even = Pair(ahead.re + mirror.re, ahead.im - mirror.im)
    odd = Pair(ahead.im + mirror.im, mirror.re - ahead.re)
    middle = (even + _twiddled(odd, *_unit_circle(-np.arange(1, half), 2 * half, x))).scaled(0.5)
    zero = a.full(first.re.shape, 0, x.dtype)
    parts = [first.re + first.im, middle.re, first.re - first.im, zero, middle.im, zero]
    both = a.concatenate(parts, -1)
    return Pair(a.at(both, slice(half + 1)), a.at(both, slice(half + 1, None)))


def _spectrum_to_real(z: Pair, length: int) -> Value:
    """The inverse, times the length. The imaginary part of a frequency that is its own mirror is ignored."""
    half, shape = z.re.shape[-1] - 1, z.re.shape[:-1]
    if length % 2:
        is_first = a.iota((half + 1,), 0).eq(0)
        weighted = a.where(is_first, z.re, z.re + z.re), a.where(is_first, 0, z.im + z.im)
        return _transform(Pair(*(a.pad_along(part, 0, -1, 0, half) for part in weighted)), len(shape), 1).re
    is_end = a.iota((half,), 0).eq(0)
    ahead, mirror = (
        Pair(a.at(z.re, key), a.where(is_end, 0, a.at(z.im, key)))
        for key in (slice(half), slice(None, 0, -1))
    )
    even = Pair(ahead.re + mirror.re, ahead.im - mirror.im)
    odd = Pair(ahead.re - mirror.re, ahead.im + mirror.im)
    joined = _plus_i(even, _twiddled(odd, *_unit_circle(np.arange(half), 2 * half, z.re)), 1)
    return a.reshape(a.stack([*_transform(joined, len(shape), 1)], -1), (*shape, 2 * half))
