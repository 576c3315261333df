"""Finds attention: a product, a scale, perhaps a causal mask, a softmax, and a second product.

One term of the second product is followed back to the query, the key and the value that it is made
of. Which counters move which of them says what each axis is, so no order of axes is special.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes

from jax_tenon.api.kernel_library import Attention
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op, identity
from jax_tenon.compiler.graph.types import BF16, F16, F32, DType
from jax_tenon.compiler.transforms.library_calls.describing import Described, Uses, source
from jax_tenon.compiler.transforms.library_calls.masks import Diagonal, sides, uniform
from jax_tenon.compiler.transforms.library_calls.positions import (
    Counter,
    Element,
    digits,
    extent,
    number,
    sweep,
)

# A masked score this low has no weight beside any score that float32 holds to the nearest whole number.
_NEGLIGIBLE = -1e8
# So has the type's lowest number, which no finite score is below, unless a scale brings it above this.
_NEGLIGIBLE_IF_LOWEST = -1e3
_SCALES = 2.0**-40, 2.0**40
_HALVES = F16, BF16


class _MismatchError(Exception):
    """The graph computes something else."""


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


def describe_attention(value: Value, uses: Uses) -> Iterator[Described]:
    for side in (0, 1):
        try:
            described = _describe(value, side, uses)
        except _MismatchError:
            continue
        yield described


def _factors(product: Element) -> tuple[list[Element], list[Counter]]:
    """The two factors of one of the element's terms, and the counters that run over its terms."""
    value, axes = product.value, product.value.attribute
    summed = [Counter(value.operands[0].shape[d]) for d, _ in axes.contracted]
    free, factors = iter(product.position[len(axes.batch) :]), []
    for side, x in enumerate(value.operands):
        along = {pair[side]: product.position[n] for n, pair in enumerate(axes.batch)}
        along |= {pair[side]: number([c]) for pair, c in zip(axes.contracted, summed, strict=True)}
        factors.append(Element(x, tuple(along[d] if d in along else next(free) for d in range(x.rank))))
    return factors, summed


def _origin(x: Element) -> Element:
    """Before it was moved, or widened from 16 bits."""
    while True:
        widened = x.value.op is Op.CONVERT and x.value.dtype is F32 and x.operand(0).value.dtype in _HALVES
        earlier = x.operand(0) if widened else x.unmoved()
        if earlier is None:
            return x
        x = earlier


def _scaling(x: Element) -> tuple[Element, float] | None:
    """What `x` is a constant multiple of, and the multiple."""
    for side in {Op.MUL: (1, 0), Op.DIV: (1,)}.get(x.value.op, ()):
        factor = uniform(x.operand(side))
        if factor is not None and _SCALES[0] < factor < _SCALES[1]:
            return x.operand(1 - side), factor if x.value.op is Op.MUL else 1 / factor
    return None


class _Walk:
    """Goes from a probability back to its query and key, and notes what lies between."""

    def __init__(self, dtype: DType, keys: list[Counter]) -> None:
        self._dtype, self._keys = dtype, keys
        self.passed: set[Value] = set()
        self.scale = 1.0
        self.diagonal: Diagonal | None = None

    def _reach(self, x: Element) -> Element:
        """The nearest value that does more than move or convert the element."""
        while True:
            _require(x.value.dtype in (self._dtype, F32))
            self.passed.add(x.value)
            earlier = x.operand(0) if x.value.op is Op.CONVERT else x.unmoved()
            if earlier is None:
                return x
            x = earlier

    def _expect(self, x: Element, op: Op) -> Element:
        x = self._reach(x)
        _require(x.value.op is op)
        return x

    def _expect_fold(self, total: Element, op: Op, x: Element) -> None:
        """`total` must be the sum or the maximum of `x` over just the keys."""
        fold = self._expect(total, Op.RESULT)
        reduction = fold.value.operands[0]
        _require(reduction.op is Op.REDUCE and a.monoid_of(reduction.regions[0]) is op)
        self.passed.add(reduction)
        array, start = reduction.operands
        _require(uniform(Element(start, ())) == identity(op, F32))
        folded, kept = {d: Counter(array.shape[d]) for d in reduction.attribute}, iter(fold.position)
        position = tuple(number([folded[d]]) if d in folded else next(kept) for d in range(array.rank))
        term = self._reach(Element(array, position))
        _require(term.value is x.value)
        _require(sweep(term.flat, digits(folded.values())) == sweep(x.flat, digits(self._keys)))

    def softmax(self, probability: Element) -> Element:
        """Returns the score."""
        ratio = self._expect(probability, Op.DIV)
        weight = self._expect(ratio.operand(0), Op.EXP)
        self._expect_fold(ratio.operand(1), Op.ADD, weight)
        shifted = self._expect(weight.operand(0), Op.SUB)
        score, peak = self._reach(shifted.operand(0)), self._reach(shifted.operand(1))
        if peak.value.op is Op.MAX:
            _require(uniform(peak.operand(0)) == -math.inf)
            peak = peak.operand(1)
        self._expect_fold(peak, Op.MAX, score)
        return score

    def product(self, score: Element) -> Element:
        """Returns the product that the score is scaled and masked from."""
        while (score := self._reach(score)).value.op is not Op.DOT:
            if scaled := _scaling(score):
                score, self.scale = scaled[0], self.scale * scaled[1]
                _require(_SCALES[0] < self.scale < _SCALES[1])
            else:
                score = self._unmasked(score)
        return score

    def _unmasked(self, score: Element) -> Element:
        for side in {Op.SELECT: (0,), Op.ADD: (1, 0)}.get(score.value.op, ()):
            if (mask := sides(score.operand(side), self._keys)) is None:
                continue
            near, far = map(float, mask.values)
            if score.value.op is Op.ADD:
                _require(near == 0)
                if far != 0:
                    self._note_mask(mask.diagonal, far * self.scale <= _NEGLIGIBLE)
                return score.operand(1 - side)
            if near != far:
                filler = uniform(score.operand(1 if far else 2))
                lowest = float(ml_dtypes.finfo(score.value.dtype.numpy).min)
                limit = _NEGLIGIBLE_IF_LOWEST if filler == lowest else _NEGLIGIBLE
                self._note_mask(mask.diagonal, filler is not None and filler * self.scale <= limit)
            return score.operand(1 if near else 2)
        raise _MismatchError

    def _note_mask(self, diagonal: Diagonal | None, negligible: bool) -> None:
        _require(negligible and diagonal and diagonal.offset >= 0 and self.diagonal is None)
        self.diagonal = diagonal

    def factor(self, x: Element) -> Element:
        """The query or the key, before it was scaled or widened."""
        while scaled := _scaling(x := _origin(x)):
            x, self.scale = scaled[0], self.scale * scaled[1]
        _require(x.value.dtype is self._dtype)
        return x


@dataclass(frozen=True)
class _Roles:
    """The digits of each of the pattern's axes."""

    batch: list[Counter]
    queries: list[Counter]
    key_heads: list[Counter]
    group: list[Counter]


def _roles(
    rows: list[Counter], keys: list[Counter], operands: Sequence[Element], diagonal: Diagonal | None
) -> _Roles:
    """Where there is a choice, it follows the order in memory, which spares copies."""
    query, key, value = ({d: abs(step) for d, step in x.flat.steps.items()} for x in operands)
    shared = sorted((d for d in rows if d in key or d in value), key=lambda d: -key.get(d, math.inf))
    own = sorted((d for d in rows if d not in shared), key=lambda d: -query.get(d, math.inf))
    key_step = max(key.get(d, 0) for d in keys)
    key_heads = [d for d in shared if key.get(d, math.inf) < key_step]
    if diagonal:
        queries = digits(diagonal.queries)
        _require(set(queries) <= set(own))
    else:
        head_step = max((query.get(d, 0) for d in key_heads), default=0)
        queries = [d for d in own if query.get(d, math.inf) > head_step]
    batch = [d for d in shared if d not in key_heads]
    return _Roles(batch, queries, key_heads, [d for d in own if d not in queries])


def _describe(result: Value, side: int, uses: Uses) -> Described:
    counters = [Counter(size) for size in result.shape]
    factors, keys = _factors(Element(result, tuple(number([c]) for c in counters)))
    value = _origin(factors[1 - side])
    dtype = value.value.dtype
    _require(dtype in (*_HALVES, F32) and result.dtype in (dtype, F32))
    walk = _Walk(dtype, keys)
    pair, depth = _factors(walk.product(walk.softmax(factors[side])))
    inside = {*walk.passed, result}
    _require(all(uses.only_within(x, inside) for x in walk.passed))
    query, key = map(walk.factor, pair)
    _require(not walk.passed & {query.value, key.value, value.value, factors[1 - side].value})

    keys, depth, counters = digits(keys), digits(depth), digits(counters)  # nothing splits them from here on
    if set(keys) & set(query.flat.steps):
        query, key = key, query
    _require(keys and not set(keys) & set(query.flat.steps) and _SCALES[0] < walk.scale < _SCALES[1])
    rows = [d for d in counters if d in factors[side].flat.steps]
    width = [d for d in counters if d not in rows]
    _require(extent(width) == extent(depth) > 0)
    roles = _roles(rows, keys, (query, key, value), walk.diagonal)

    lines = [*roles.batch, *roles.queries, *roles.key_heads, *roles.group]
    key_lines = [*roles.batch, *keys, *roles.key_heads]
    operands = (
        query.gathered(lines + depth),
        key.gathered(key_lines + depth),
        value.gathered(key_lines + width),
    )
    masked = walk.diagonal is not None and walk.diagonal.offset < extent(keys) - 1
    pattern = Attention(
        batch=extent(roles.batch),
        queries=extent(roles.queries),
        keys=extent(keys),
        heads=extent(roles.key_heads + roles.group),
        key_heads=extent(roles.key_heads),
        width=extent(width),
        type=dtype.name,
        weight_type=factors[side].value.dtype.name,
        result_type=result.dtype.name,
        scale=walk.scale,
        causal_offset=walk.diagonal.offset if walk.diagonal and masked else None,
    )

    def finish(computed: Value) -> Value:
        axes = lines + width
        split = a.reshape(computed, [d.size for d in axes])
        return a.reshape(a.transpose(split, map(axes.index, counters)), result.shape)

    return Described(pattern, tuple(map(source, operands)), 4 * result.size * pattern.keys, finish=finish)
