"""The kinds of long reduction. Each adds its inputs to a draft, and returns the source of its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes

from jax_tenon.tools.conformance.fuzz.accuracy.data import FACTORS, PATTERNS, SPREAD
from jax_tenon.tools.conformance.fuzz.accuracy.draft import Draft

# Beyond this, a float32 accumulator that takes updates one by one may itself be a float16 ULP off.
_MAX_UPDATES_PER_ROW = 4096
_MAX_TABLE_ROWS = 1 << 18


def _layout(d: Draft, parts: int) -> tuple[list[int], tuple[int, ...]]:
    """A shape, and its axes that are to be reduced."""
    sizes = [(n, True) for n in d.split(parts)] + [(d.side(), False) for _ in range(d.one_of(0, 1, 1, 1, 2))]
    d.random.shuffle(sizes)
    return [n for n, _ in sizes], tuple(i for i, (_, reduced) in enumerate(sizes) if reduced)


def _operand(
    d: Draft, patterns: Sequence[str] = PATTERNS, smooth: bool = True
) -> tuple[str, tuple[int, ...]]:
    """An input or a view of one, and the axes to reduce."""
    shape, axes = _layout(d, d.one_of(1, 1, 1, 2, 3))
    x = d.terms(shape, axes, patterns, smooth)
    view = d.one_of(*["plain"] * 4, "transposed", "strided", "flipped")
    if view == "transposed":
        order = d.random.sample(range(len(shape)), len(shape))
        return d.let(f"{x}.transpose({order})"), tuple(sorted(map(order.index, axes)))
    if view == "strided":
        axis = max(axes, key=shape.__getitem__)
        return d.let(f"lax.slice_in_dim({x}, {d.one_of(0, 1)}, None, 2, {axis})"), axes
    return d.let(f"jnp.flip({x}, {d.one_of(*axes)})") if view == "flipped" else x, axes


def total(d: Draft) -> str:
    x, axes = _operand(d)
    if d.is_narrow:  # `jnp.sum` would convert to float32 itself
        return f"lax.reduce_sum({x}, {axes})"
    return d.epilogue(f"{d.prologue(x)}.{d.one_of('sum', 'mean')}({axes})")


def statistic(d: Draft) -> str:
    name = d.one_of("var", "std", "norm", *["logsumexp", "softmax"] * (not d.is_complex))
    if name in ("var", "std"):
        x, axes = _operand(d, SPREAD, smooth=False)
        return f"{x}.{name}({axes})"
    x, axes = _operand(d, smooth=name == "logsumexp")
    return f"jnp.linalg.vector_norm({x}, axis={axes})" if name == "norm" else f"jax.nn.{name}({x}, {axes})"


def nested(d: Draft) -> str:
    """One level is long, and the others are mostly short."""
    sizes = [d.side((2, 2, 3, 4, 8, 33, 300))] + [d.side() for _ in range(d.one_of(0, 0, 1))]
    sizes += d.split(d.one_of(1, 1, 2))
    order = d.random.sample(range(len(sizes)), len(sizes)) if d.chance(0.5) else [*range(len(sizes))]
    x = d.prologue(d.terms([sizes[i] for i in order], [order.index(len(sizes) - 1)]))
    while order:
        inner = sorted(order)[-d.one_of(1, 1, 2) :] if d.chance(0.8) else [d.one_of(*order)]
        x = d.let(d.epilogue(f"{x}.{d.one_of('sum', 'mean', 'mean')}({tuple(map(order.index, inner))})"))
        order = [i for i in order if i not in inner]
    return x


def siblings(d: Draft) -> str:
    """Reductions of one array along unlike axes."""
    x = d.terms([*d.split(2), d.side()], (0, 1))
    axes = d.random.sample([(0,), (1,), (0, 1), (0, 1, 2), (1, 2), (0, 2)], d.one_of(2, 3))
    return " + ".join(f"{d.prologue(x)}.{d.one_of('sum', 'mean')}({a}, keepdims=True)" for a in axes)


def pairwise(d: Draft) -> str:
    m, n = d.split(2) if d.chance(0.3) else [d.awkward(math.isqrt(d.length)) for _ in range(2)]
    distance = d.chance(0.25) and not d.differentiated
    u, v = (d.terms([k], [0], SPREAD if distance else PATTERNS) for k in (m, n))
    pairs = f"abs({u}[:, None] - {v})" if distance else f"({u}[:, None] {d.one_of('*', '*', '+')} {v})"
    result = f"{pairs}.{d.one_of('sum()', 'mean()', 'mean()', 'mean(0).sum()', 'sum(1).mean()')}"
    if d.chance(0.5):
        w = d.terms([d.one_of(3, 100, 1000)], [0])
        result += f" + {d.one_of(0, 1e-4, 1)} * ({w} * {w}).sum()"
    return result


def normalised(d: Draft) -> str:
    x, axes = _operand(d, smooth=False)
    x, over = d.let(f"{d.prologue(x)} + 1e-9"), f"({axes}, keepdims=True)"
    y = d.let(d.one_of(f"{x} / {x}.sum{over}", f"{x} * lax.rsqrt(({x} * {x}).mean{over})"))
    return d.one_of(y, f"({y} * {x}).sum({axes})", f"{y}.mean()")


def matmul(d: Draft) -> str:
    sizes = dict(zip("kl", d.split(d.one_of(1, 1, 1, 1, 2))))
    contracted, free = "".join(sizes), d.one_of("", "m", "n", "mn", "mn", "mn", "bmn", "b", "bm")
    sizes |= {letter: d.side() for letter in d.random.sample(free, len(free))}
    if free == "mn":  # the operands grow with the longer side only
        sizes[min(free, key=sizes.__getitem__)] = min(d.one_of(2, 8, 16, 32), max(sizes["m"], sizes["n"]))
    specs = [free.replace("n", "") + contracted, free.replace("m", "").replace("n", contracted + "n")]
    specs[1] += contracted * ("n" not in free)
    specs = ["".join(d.random.sample(x, len(x))) if d.chance(0.4) else x for x in specs]
    lhs, rhs = (d.prologue(d.terms([sizes[c] for c in x], [*map(x.index, contracted)])) for x in specs)
    option = d.one_of(
        "", "", ", preferred_element_type=jnp.float32" if d.is_narrow else ", precision='highest'"
    )
    return d.epilogue(f"jnp.einsum('{','.join(specs)}->{free}', {lhs}, {rhs}{option})")


def ragged_dot(d: Draft) -> str:
    groups, long, short, n = d.side((1, 2, 3, 5)), d.awkward(d.length), d.side(), d.one_of(1, 3, 8)
    # The gradient of the weights sums over the rows.
    m, k = (long, short) if d.differentiated and d.chance(0.7) else (short, long)
    lhs, rhs = d.terms([m, k], [int(k == long)]), d.terms([groups, k, n], [1])
    sizes = d.add(f"group_sizes({m}, {groups}, seed={d.seed()})", (), batchable=False)
    d.vmappable = False
    return f"lax.ragged_dot({lhs}, {rhs}, {sizes.name})"


def attention(d: Draft) -> str:
    keys, depth, queries = d.awkward(d.length), d.one_of(2, 4, 8), d.side()
    q, k = d.terms([queries, depth], [1], smooth=False), d.terms([keys, depth], [0], smooth=False)
    # Small scores, since `exp` turns their absolute error into a relative one.
    return f"jax.nn.softmax({q} @ {k}.T / {8 * depth}) @ {d.terms([keys, depth], [0])}"


def convolution(d: Draft) -> str:
    rank, groups = d.one_of(1, 2, 2), d.side((1, 1, 1, 2))
    if d.differentiated:  # the gradient of the weights sums over the batch and the image
        batch, *image = sorted(d.split(rank + 1))
        channels, window = d.side((1, 2, 3, 8)), [min(n, d.one_of(1, 2, 3)) for n in image]
    else:
        channels, *window = d.split(rank + 1)
        batch, image = d.side((1, 2, 3)), [n + d.side((1, 2, 3, 9)) - 1 for n in window]
    spatial, features = "HW"[:rank], groups * d.side((1, 2, 4, 16))
    specs = d.one_of((f"N{spatial}C", f"{spatial}IO"), (f"NC{spatial}", f"OI{spatial}"))
    lhs = {"N": batch, "C": channels * groups, **dict(zip(spatial, image))}
    rhs = {"O": features, "I": channels, **dict(zip(spatial, window))}
    x, w = (d.terms([sizes[c] for c in spec], range(rank + 2)) for sizes, spec in zip((lhs, rhs), specs))
    d.smooth = d.smooth[1:] if d.chance(0.8) else d.smooth
    geometry = f"{[d.one_of(1, 1, 2)] * rank}, {[d.one_of((0, 0), (0, 0), (1, 1), (0, 1))] * rank}"
    options = f"dimension_numbers={(*specs, specs[0])}, feature_group_count={groups}"
    return d.epilogue(f"lax.conv_general_dilated({d.prologue(x)}, {w}, {geometry}, {options})")


def window(d: Draft) -> str:
    shape, axes = _layout(d, d.one_of(1, 1, 2))
    sizes = [n if i in axes else 1 for i, n in enumerate(shape)]
    axis, strides, steps = d.one_of(*axes), [1] * len(shape), d.side((1, 2, 3, 9, 40)) - 1
    strides[axis] = d.one_of(1, 2, max(sizes[axis] // 2, 1), sizes[axis])
    shape[axis] += steps * strides[axis]
    padding = [d.one_of((0, 0), (1, 0)) if i == axis else (0, 0) for i in range(len(shape))]
    # The gradient has a window for each element, which takes too long unless they are short.
    x = d.prologue(d.terms(shape, axes, smooth=math.prod(shape) * d.length < 1 << 22))
    return f"lax.reduce_window({x}, jnp.{d.dtype}.dtype.type(0), lax.add, {sizes}, {strides}, {padding})"


def cumsum(d: Draft) -> str:
    shape, (axis,) = _layout(d, 1)
    reverse, heavy = d.chance(0.3), d.chance(0.4)
    x = d.terms(shape, [axis], ["heavy last" if reverse else "heavy"] if heavy else (*PATTERNS, "sparse"))
    if d.is_complex or (not heavy and d.chance(0.4)):
        return d.epilogue(f"lax.cumsum({d.prologue(x)}, {axis}, reverse={reverse})")
    d.running = axis - len(shape), reverse
    return f"lax.cumsum({x}, {axis}, reverse={reverse})"


def cumlogsumexp(d: Draft) -> str:
    shape, (axis,) = _layout(d, 1)
    return f"lax.cumlogsumexp({d.terms(shape, [axis], smooth=False)} + 1, {axis}, reverse={d.chance(0.3)})"


def _factors(d: Draft, shape: Sequence[int], axis: int, reach: int) -> str:
    # Any stretch of factors then has a product in range, so any tree that keeps their order is right.
    info = ml_dtypes.finfo(d.stored)
    reach = max(min(reach, min(-info.minexp, info.maxexp) // 2 - 2), 1)
    how = f"axis={axis - len(shape)}, seed={d.seed()}, reach={reach}"
    x = d.add(f"factors({d.one_of(*FACTORS)!r}, jnp.{d.stored}, {{}}, {how})", shape)
    return x.name if d.stored == d.dtype else f"{x.name}.astype(jnp.{d.dtype})"


def product(d: Draft) -> str:
    shape, (axis,) = _layout(d, 1)
    x = _factors(d, shape, axis, d.one_of(1, 16, 40))
    return d.one_of(f"lax.reduce_prod({x}, ({axis},))", f"lax.cumprod({x}, {axis}, reverse={d.chance(0.3)})")


def combiner(d: Draft) -> str:
    x, axes = _operand(d, smooth=False)
    number = f"jnp.{d.dtype}.dtype.type"
    kind = d.one_of("sum", "pair", *["logaddexp", "logaddexp", "maximum"] * (not d.is_complex))
    if kind == "sum":
        return f"lax.reduce({x}, {number}(0), lambda p, q: q + p, {axes})"
    if kind == "logaddexp":
        return f"lax.reduce({x}, {number}('-inf'), jnp.logaddexp, {axes})"
    second = "p[1] + q[1]" if kind == "pair" else "lax.max(p[1], q[1])"
    both = d.let(
        f"lax.reduce(({x}, {x} * {x}), ({number}(0),) * 2, lambda p, q: (p[0] + q[0], {second}), {axes})"
    )
    # Stock is accurate only if one result is unused, and otherwise earns a large allowance.
    return d.one_of(f"{both}[0] + {both}[1]", f"{both}[0]", f"{both}[{int(kind == 'pair')}]")


def affine_maps(d: Draft) -> str:
    """Composing them is associative, and not commutative."""
    shape, (axis,) = _layout(d, 1)
    maps = f"({_factors(d, shape, axis, 3)}, {d.terms(shape, [axis], smooth=False)})"
    compose = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"
    number = d.let(f"jnp.{d.dtype}.dtype.type")
    return f"lax.reduce({maps}, ({number}(1), {number}(0)), {compose}, ({axis},))[1]"


def scatter_add(d: Draft) -> str:
    count, width = d.awkward(d.length), [d.side((1, 3, 8, 64))] * d.chance(0.5)
    used = max(d.one_of(1, 2, 7, 50), -(-count // _MAX_UPDATES_PER_ROW))
    rows = max(used, d.one_of(1, 100, min(d.room * d.length, _MAX_TABLE_ROWS)))
    d.length = -(-count // used)
    updates, ordered = d.terms([count, *width], [0], smooth=False), d.chance(0.3)
    at = d.add(
        f"indices({count}, {rows}, {used}, ordered={ordered}, seed={d.seed()})", (), batchable=False
    ).name
    kind = d.one_of("segments", "table", "embedding")
    if kind == "segments":
        return f"jax.ops.segment_sum({updates}, {at}, {rows}, indices_are_sorted={ordered})"
    table = d.terms([rows, *width], [0], smooth=False)
    if kind == "table":
        return f"{table}.at[{at}].add({updates})"
    return f"jax.vjp(lambda table: table[{at}], {table})[1]({updates})[0]"


class Form(NamedTuple):
    build: Callable[[Draft], str]
    weight: float
    cost: int  # the time and memory that a term takes, beside one of a plain sum
    narrow_weight: float = 0  # in types of 16 bits or fewer
    takes_complex: bool = True


FORMS = (
    Form(total, 3, 1, narrow_weight=2),
    Form(statistic, 3, 2),
    Form(nested, 4, 1),
    Form(siblings, 2, 2),
    Form(pairwise, 4, 1),
    Form(normalised, 2, 2),
    Form(matmul, 5, 2, narrow_weight=2),
    Form(ragged_dot, 1, 16, narrow_weight=0.5),
    Form(attention, 1.5, 16, takes_complex=False),
    Form(convolution, 3, 16, narrow_weight=1),
    Form(window, 2, 8, narrow_weight=1),
    Form(cumsum, 5, 2, narrow_weight=2),
    Form(cumlogsumexp, 1, 8, takes_complex=False),
    Form(product, 2, 4, narrow_weight=0.5),
    Form(combiner, 3, 4),
    Form(affine_maps, 1, 8),
    Form(scatter_add, 0.5, 16, narrow_weight=4),
)
