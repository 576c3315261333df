"""The kinds of step that a program is made of, other than loops and branches."""

from __future__ import annotations

import math

from jax_tenon.tools.conformance.fuzz.builder import Builder, Variable, lax_call, require
from jax_tenon.tools.conformance.fuzz.program import Shape, as_tuple

_BINARY = {
    "b": ("bitwise_and", "bitwise_or", "bitwise_xor"),
    "i": ("add", "add", "sub", "mul", "max", "min", "bitwise_and", "bitwise_xor"),
    "f": ("add", "add", "sub", "sub", "mul", "mul", "max", "min"),
    "c": ("add", "sub", "mul"),
}
_UNARY = {
    "b": ("bitwise_not",),
    "i": ("neg", "abs", "sign", "bitwise_not"),
    "u": ("bitwise_not",),
    "f": ("neg", "abs", "sign"),
    "c": ("neg", "conj", "real", "imag"),
}
_REDUCTIONS = {
    "b": ("and", "or", "xor"),
    "i": ("sum", "sum", "sum", "prod", "max", "min", "and", "or", "xor"),
    "f": ("sum", "sum", "sum", "sum", "sum", "prod", "max", "max", "min"),
    "c": ("sum",),
}
_BINARY["u"], _REDUCTIONS["u"] = _BINARY["i"], _REDUCTIONS["i"]


def replaced(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


def combine(b: Builder, x: Variable, y: Variable) -> Variable:
    name, most = b.one_of(*_BINARY[x.kind]), 12 if "16" in x.dtype else 2000
    pair = [b.small(z, most) for z in (x, y)] if x.kind in "fc" else [x, y]
    return b.call(name, *pair[:: b.one_of(1, -1)])


def binary(b: Builder) -> None:
    x = b.operand()
    for _ in range(b.one_of(1, 1, 2, 4)):
        x = combine(b, x, b.like(x.dtype, x.shape))


def unary(b: Builder) -> None:
    x = b.operand()
    if b.chance(0.4):
        b.call(b.one_of(*_UNARY[x.kind]), x)
    elif x.kind in "iu" and b.chance(0.5):
        b.call(b.one_of("div", "rem", "shift_left"), x, f"{x.dtype}({b.one_of(1, 2, 3, 4, 7)})")
    else:
        b.call(b.one_of(*_BINARY[x.kind]), x, b.scalar(x.dtype))


def costly(b: Builder) -> None:
    """Compilers treat slow functions differently. No whole operand brings these near a tie."""
    x = b.operand("f")
    x = x if x.dtype == "f64" else b.converted(x, "f32")
    name = b.one_of("exp", "tanh", "sqrt", "div")
    if name == "div":
        b.call("floor", lax_call("div", x, f"{x.dtype}(4)"))
    elif name == "tanh":
        b.call("round", lax_call("mul", lax_call("tanh", x), f"{x.dtype}(8)"))
    elif name == "exp":
        b.call("round", lax_call("exp", lax_call("min", x, f"{x.dtype}(3)")))
    else:
        b.call("round", lax_call("sqrt", lax_call("abs", b.small(x, 10_000))))


def select(b: Builder) -> None:
    x = b.operand()
    other = b.like(x.dtype, x.shape)
    if b.chance(0.3):
        chosen = b.like("i1", b.one_of((), x.shape))
    elif x.rank and b.chance(0.4):
        counts = [b.call("broadcasted_iota", "i32", x.shape, b.random.randrange(x.rank)) for _ in range(2)]
        chosen = b.call(b.one_of("eq", "le", "gt"), counts[0], b.one_of(counts[1], b.position(max(x.shape))))
    else:
        name = b.one_of("eq", "ne") if x.kind == "c" else b.one_of("eq", "ne", "lt", "le", "gt", "ge")
        chosen = b.call(name, x, b.one_of(other, b.scalar(x.dtype)))
    b.call("select", chosen, other, b.one_of(x, x, lax_call("full", x.shape, b.scalar(x.dtype))))


def convert(b: Builder) -> None:
    b.converted(b.operand(), b.one_of(*b.dtypes))


def source(b: Builder) -> None:
    dtype, shape = b.one_of(*b.dtypes), b.shape()
    if shape and dtype != "i1" and b.chance(0.6):
        b.call("broadcasted_iota", dtype, shape, b.random.randrange(len(shape)))
    else:
        b.call("full", shape, b.scalar(dtype))


def barrier(b: Builder) -> None:
    b.call("optimization_barrier", b.operand())


def broadcast(b: Builder) -> None:
    x = b.operand()
    axis = b.random.randint(0, x.rank)
    shape = (*x.shape[:axis], b.length(b.max_elements / max(x.size, 1)), *x.shape[axis:])
    wide = b.call("broadcast_in_dim", x, shape, tuple(d for d in range(x.rank + 1) if d != axis))
    if b.chance(0.7):
        combine(b, wide, b.like(x.dtype, shape))


def transpose(b: Builder) -> None:
    x = b.operand(min_rank=2)
    b.call("transpose", x, b.permutation(x.rank))


def reshape(b: Builder) -> None:
    x = b.operand()
    first = b.random.randint(0, x.rank)
    last = b.random.randint(first, x.rank)
    size = math.prod(x.shape[first:last])
    factor = b.one_of(*(n for n in (1, 2, 3, 4, 8, *b.lengths) if n and size % n == 0))
    middle = b.one_of((size,), (factor, size // factor), (size // factor, factor))
    b.call("reshape", x, x.shape[:first] + middle + x.shape[last:])


def reverse(b: Builder) -> None:
    x = b.operand(min_rank=1)
    b.call("rev", x, b.some_of(range(x.rank), 1))


def strided_slice(b: Builder) -> None:
    x = b.operand(min_rank=1)
    starts = tuple(min(n, b.one_of(0, 0, 0, 1, 2, n // 2)) for n in x.shape)
    limits = tuple(
        max(s, b.one_of(n, n, n, n - 1, min(n, s + 1), min(n, s + b.length())))
        for s, n in zip(starts, x.shape)
    )
    b.call("slice", x, starts, limits, tuple(b.one_of(1, 1, 1, 2, 2, 3, 5) for _ in x.shape))


def pad(b: Builder) -> None:
    x = b.operand(min_rank=1)
    config = [(0, 0, 0)] * x.rank
    for d in b.some_of(range(x.rank), 1):
        config[d] = (b.one_of(0, 1, 1, 2, 9, -1), b.one_of(0, 1, 1, 3, 8, -2), b.one_of(0, 0, 0, 1, 2))
        require(x.shape[d] + min(config[d][0], 0) + min(config[d][1], 0) >= 0)
    b.call("pad", x, b.like(x.dtype, ()) if b.chance(0.3) else b.scalar(x.dtype), config)


def concatenate(b: Builder) -> None:
    x = b.operand(min_rank=1)
    axis, parts = b.random.randrange(x.rank), [x]
    for _ in range(b.one_of(1, 1, 1, 2, 3, 6)):
        parts.append(b.like(x.dtype, replaced(x.shape, axis, b.one_of(x.shape[axis], 1, b.length()))))
    b.call("concatenate", b.random.sample(parts, len(parts)), axis)


def stencil(b: Builder) -> None:
    """Combines an array with itself, rolled or shifted."""
    x = total = b.pick(lambda x: x.rank and x.size)
    for _ in range(b.one_of(1, 2, 4)):
        axis = b.random.randrange(x.rank)
        n = x.shape[axis]
        cut = b.one_of(1, n - 1, n // 2)
        if b.chance(0.5):
            head = b.call("slice", x, (0,) * x.rank, replaced(x.shape, axis, cut))
            tail = b.call("slice", x, replaced((0,) * x.rank, axis, cut), x.shape)
            moved = b.call("concatenate", [tail, head], axis)
        else:
            shift = b.one_of(1, -1)
            config = [(shift, -shift, 0) if d == axis else (0, 0, 0) for d in range(x.rank)]
            moved = b.call("pad", x, b.scalar(x.dtype), config)
        total = combine(b, total, moved)


def _summable(b: Builder, x: Variable, count: int) -> Variable:
    if x.kind == "f" and "16" in x.dtype and count > 40:
        x = b.converted(x, "f32")
    return b.small(x, max(12, (100 if "16" in x.dtype else 1 << 23) // max(count, 1)))


def reduce(b: Builder) -> None:
    """At times the totals go back into the array, as in a softmax."""
    x = b.operand(min_rank=1)
    axes = b.one_of((x.rank - 1,), (b.random.randrange(x.rank),), b.some_of(range(x.rank), 1))
    for _ in range(b.one_of(1, 1, 2, 3)):
        x = _summable(b, x, math.prod(x.shape[d] for d in axes))
        total = b.call(f"reduce_{b.one_of(*_REDUCTIONS[x.kind])}", x, axes)
        if b.chance(0.5):
            kept = tuple(d for d in range(x.rank) if d not in axes)
            x = combine(b, x, b.call("broadcast_in_dim", b.small(total, 100), x.shape, kept))
        if b.chance(0.2):
            axes = b.some_of(range(x.rank), 1)


def reduce_pair(b: Builder) -> None:
    x = b.converted(b.operand("if", 1), "i32")
    first, second = b.one_of("add", "bitwise_xor"), b.one_of("max", "min")
    identities = f"(i32(0), i16({-32768 if second == 'max' else 32767}))"
    function = f"lambda p, q: (lax.{first}(p[0], q[0]), lax.{second}(p[1], q[1]))"
    b.call_many(2, "reduce", (x, b.like("i16", x.shape)), identities, function, b.some_of(range(x.rank), 1))


def argmax(b: Builder) -> None:
    x = b.pick(lambda x: x.rank and x.size and x.kind != "c")
    b.call(b.one_of("argmax", "argmin"), x, b.random.randrange(x.rank), b.one_of("i32", "i32", "i64"))


def cumulative(b: Builder) -> None:
    x = b.operand("iufc", 1)
    axis = b.random.randrange(x.rank)
    name = "cumsum" if x.kind == "c" else b.one_of("cumsum", "cumsum", "cummax", "cummin", "cumprod")
    b.call(name, _summable(b, x, x.shape[axis]), axis, b.chance(0.3))


def window(b: Builder) -> None:
    x = b.small(b.pick(lambda x: x.rank and x.size and x.kind in "if"))
    axes = b.some_of(range(x.rank), 1)[-2:]

    def each(*choices: object) -> tuple[object, ...]:
        return tuple(b.one_of(*choices) if d in axes else choices[0] for d in range(x.rank))

    name = b.one_of("add", "max", "min")
    lowest = "-inf" if x.kind == "f" else str(-(1 << int(x.dtype[1:]) - 1))
    identity = {"add": "0", "max": lowest, "min": "inf" if x.kind == "f" else f"~{lowest}"}[name]
    geometry = each(1, 2, 2, 3, 3, 7), each(1, 1, 2, 3), each((0, 0), (0, 0), (1, 1), (0, 2), (1, 0))
    b.call(
        "reduce_window",
        x,
        f"{x.dtype}({identity})",
        f"lax.{name}",
        *geometry,
        each(1, 1, 1, 2),
        each(1, 1, 1, 2),
    )


def dot(b: Builder) -> None:
    x = b.small(b.operand("iufc", b.one_of(1, 2, 2)), 40)
    order = b.permutation(x.rank) if b.chance(0.6) else tuple(reversed(range(x.rank)))
    count = b.one_of(1, 1, 1, 1, 1, 2, 0)
    summed, batch = (
        order[:count],
        order[count:][::-1][: b.one_of(0, 0, 1, 2) if x.rank > 2 else b.chance(0.1)],
    )
    shape = [x.shape[d] for d in (*batch, *summed)]
    kept = math.prod(n for d, n in enumerate(x.shape) if d not in summed)
    room = min(b.max_elements / max(1, kept, math.prod(shape)), 2e8 / b.repeats / max(1, x.size))
    for _ in range(b.one_of(0, 1, 1, 1, 1, 2)):
        shape.append(max(b.length(room), b.length(room)))
        room /= max(1, shape[-1])
    places = b.permutation(len(shape)) if b.chance(0.6) else tuple(range(len(shape)))
    y = b.small(b.like(x.dtype, tuple(shape[places.index(d)] for d in range(len(shape)))), 40)
    numbers = (summed, places[len(batch) : len(batch) + len(summed)]), (batch, places[: len(batch)])
    if b.chance(0.3):
        x, y, numbers = y, x, (numbers[0][::-1], numbers[1][::-1])
    wider = {"bf16": "f32", "f16": "f32", "i8": "i32"}.get(x.dtype) if b.chance(0.8) else None
    product = b.call("dot_general", x, y, numbers, f"preferred_element_type={wider}")
    if b.chance(0.4):
        combine(b, product, b.like(product.dtype, product.shape))


def layers(b: Builder) -> None:
    """Products among norms and other row-wise work, with sizes that often coincide, as in a network."""
    width = b.one_of(*(n for n in (17, 24, 32, 45, 64, 130, 256) if n * n <= max(b.max_elements, 600)))
    rows = b.one_of(width, b.length(b.max_elements / width), max(1, b.max_elements // width // b.repeats))
    x = b.like(b.one_of("f32", "f32", "f64", "i32"), (rows, width))
    for _ in range(b.one_of(1, 2, 3)):
        for axis in b.one_of((), (1,), (1,), (0,), (1, 1), (0, 1)):
            total = b.call(b.one_of("reduce_sum", "reduce_max"), _summable(b, x, x.shape[axis]), (axis,))
            spread = b.call("broadcast_in_dim", total, x.shape, (1 - axis,))
            x = b.call(b.one_of("add", "sub", "max"), x, spread)
        weights = b.like(x.dtype, (width, width))
        factors = [b.small(y, 2000 if y is x else 12) for y in (x, weights)]
        product = b.call("dot_general", *factors, (((1,), (b.one_of(0, 1),)), ((), ())))
        x = b.small(b.call("add", product, factors[0]) if b.chance(0.3) else product, 40)


def ragged_dot(b: Builder) -> None:
    x = b.small(b.pick(lambda x: x.rank == 2 and x.size and x.kind == "f"))
    groups = b.one_of(1, 2, 3, 8)
    columns = b.length(b.max_elements / max(x.shape[0], groups * x.shape[1]))
    y = b.small(b.like(x.dtype, (groups, x.shape[1], columns)))
    b.call("ragged_dot", x, y, b.input("i32", (groups,), 0, b.one_of(1, 1, 2) * x.shape[0] // groups))


def convolution(b: Builder) -> None:
    if b.chance(0.4):
        b.input(b.one_of(*b.dtypes), b.shape(b.one_of(3, 4, 4)))
    x = b.small(b.pick(lambda x: 3 <= x.rank <= 5 and x.size and x.kind in "ifc"))
    spatial = range(x.rank - 2)
    layouts = [tuple(range(x.rank)), (0, x.rank - 1, *range(1, x.rank - 1))]
    numbers = [b.one_of(*layouts, b.permutation(x.rank))] * 3
    numbers[1] = b.one_of(layouts[0], (x.rank - 1, x.rank - 2, *spatial), b.permutation(x.rank))
    numbers[2] = b.one_of(numbers[0], numbers[0], b.permutation(x.rank))
    batch, features = (x.shape[d] for d in numbers[0][:2])
    feature_groups = b.one_of(1, 1, 1, features, math.gcd(features, 6))
    batch_groups = math.gcd(batch, 6) if feature_groups == 1 and b.chance(0.15) else 1
    groups = feature_groups * batch_groups
    outputs = groups * max(1, b.length(min(100, b.max_elements * features / x.size / groups)))
    sizes = [outputs, features // feature_groups, *(b.one_of(1, 2, 3, 3, 5 - len(spatial)) for _ in spatial)]
    require(groups <= 130 and b.repeats * groups * math.prod(sizes[2:]) < 3000)
    kernel = b.small(b.like(x.dtype, tuple(sizes[numbers[1].index(d)] for d in range(x.rank))))
    strides, spacing, dilation = (tuple(b.one_of(1, 1, 1, 1, 2, n) for _ in spatial) for n in (3, 1, 1))
    padding = [b.one_of((0, 0), (1, 1), (1, 1), (2, 0), (0, 1), (-1, 2)) for _ in spatial]
    layout = lax_call("ConvDimensionNumbers", *numbers)
    b.call(
        "conv_general_dilated",
        x,
        kernel,
        strides,
        padding,
        spacing,
        dilation,
        layout,
        feature_groups,
        batch_groups,
    )


def _part(b: Builder, x: Variable) -> tuple[Shape, str]:
    sizes = tuple(
        b.one_of(n, n, min(n, 1), min(n, 1), max(n - 1, 0), b.length(n) if n else 0) for n in x.shape
    )
    return sizes, as_tuple([b.position(n) if size < n else "i32(0)" for n, size in zip(x.shape, sizes)])


def dynamic_slice(b: Builder) -> None:
    x = b.operand(min_rank=1)
    sizes, starts = _part(b, x)
    b.call("dynamic_slice", x, starts, sizes)


def updated(b: Builder, x: Variable) -> Variable:
    """Overwrites a part, often with something read from the same array."""
    sizes, starts = _part(b, x)
    update = b.like(x.dtype, sizes)
    if b.chance(0.6):
        read = starts if b.chance(0.5) else as_tuple([b.position(n) for n in x.shape])
        old = b.call("dynamic_slice", x, read, sizes)
        if b.chance(0.2):
            old = b.call("rev", old, b.some_of(range(x.rank), 1))
        update = combine(b, old, update) if b.chance(0.7) else old
    return b.call("dynamic_update_slice", x, update, starts)


def update(b: Builder) -> None:
    before = after = b.operand(min_rank=1)
    for _ in range(b.one_of(1, 1, 2, 3)):
        after = updated(b, after)
    if b.chance(0.3):
        combine(b, before, after)


def _windows(b: Builder, x: Variable, maker: str) -> tuple[Variable, tuple[Shape, ...], Shape, Shape]:
    """For a gather or scatter: the indices, the dimension numbers, a window's sizes and the shape of all."""
    order = b.permutation(x.rank)
    indexed = order[: b.one_of(1, 1, 1, 2, 3)]
    batching = tuple(sorted(order[len(indexed) :][: b.one_of(0, 0, 1, 2)]))
    collapsed = tuple(sorted(d for d in indexed if maker == "distinct" or b.chance(0.75)))
    spanned = [d for d in range(x.rank) if d not in batching + collapsed]
    sizes = tuple(
        (min(n, b.one_of(2, 3, 9)) if d in indexed or b.chance(0.1) else n) if d in spanned else 1
        for d, n in enumerate(x.shape)
    )
    batch = [x.shape[d] for d in batching]
    for _ in range(b.one_of(0, 1, 1, 1, 2)):
        batch.append(b.length(b.max_elements / max(1, math.prod(sizes) * math.prod(batch))))
    places = b.permutation(len(batch))
    shape = [batch[places.index(d)] for d in range(len(batch))]
    extent = max(x.shape[d] for d in indexed)
    if maker == "whole" and b.chance(0.3):
        indices = b.like("i32", (*shape, len(indexed)))
    else:
        dtype = b.one_of("i32", "i32", "i32", "i64", "u32")
        indices = b.input(dtype, (*shape, len(indexed)), b.one_of(0, -1), extent - b.one_of(0, 1), maker)
    rank = len(shape) + len(spanned)
    window_axes = tuple(sorted(b.one_of(range(len(shape), rank), b.permutation(rank)[: len(spanned)])))
    for axis, d in zip(window_axes, spanned):
        shape.insert(axis, sizes[d])
    return indices, (window_axes, collapsed, indexed, batching, places[: len(batching)]), sizes, tuple(shape)


def gather(b: Builder) -> None:
    x = b.pick(lambda x: x.rank and x.size)
    indices, numbers, sizes, _ = _windows(b, x, "whole")
    mode = b.one_of("mode='clip'", "mode='fill', fill_value=1")
    b.call("gather", x, indices, lax_call("GatherDimensionNumbers", *numbers), sizes, mode)


def scattered(b: Builder, x: Variable) -> Variable:
    require(x.rank and x.size)
    name = b.one_of("scatter", "scatter_add", "scatter_add", "scatter_min", "scatter_max")
    name = "scatter" if x.kind == "b" or (x.kind == "c" and name != "scatter_add") else name
    indices, numbers, _, shape = _windows(b, x, "distinct" if name == "scatter" else "whole")
    mode = "mode='clip'" if name != "scatter" and b.chance(0.3) else "mode='drop'"
    updates = b.small(b.like(x.dtype, shape), 40)
    return b.call(name, x, indices, updates, lax_call("ScatterDimensionNumbers", *numbers), mode)


def scatter(b: Builder) -> None:
    before = b.operand(min_rank=1)
    after = scattered(b, before)
    if b.chance(0.2):
        combine(b, before, after)


def sort(b: Builder) -> None:
    x = b.operand("biuf", 1)
    xs = [x, *(b.like(b.one_of("i32", "f32", "i8", "f64"), x.shape) for _ in range(b.one_of(0, 1, 1, 2)))]
    axis, keys = b.random.randrange(x.rank), b.random.randint(1, len(xs))
    b.call_many(len(xs), "sort", as_tuple(xs), f"dimension={axis}", f"num_keys={keys}")


def top_k(b: Builder) -> None:
    x = b.pick(lambda x: x.rank and x.size and x.kind in "iuf")
    # This tells the zeros apart, and the sign of a zero sum is open. Adding one leaves only +0.
    keys = lax_call("add", x, f"{x.dtype}(1)") if x.kind == "f" else x
    b.call_many(2, "top_k", keys, min(x.shape[-1], b.one_of(1, 2, 5, 8, 40, x.shape[-1])))


WEIGHTS = {
    binary: 8,
    unary: 3,
    costly: 3,
    select: 3,
    convert: 2,
    source: 1,
    barrier: 0.5,
    broadcast: 3,
    transpose: 4,
    reshape: 4,
    reverse: 2,
    strided_slice: 3,
    pad: 2,
    concatenate: 3,
    stencil: 2,
    reduce: 7,
    reduce_pair: 0.5,
    argmax: 1.5,
    cumulative: 1.5,
    window: 2,
    dot: 8,
    layers: 4,
    ragged_dot: 1.5,
    convolution: 3,
    dynamic_slice: 2,
    update: 4,
    gather: 3,
    scatter: 3,
    sort: 1,
    top_k: 1,
}
