"""Transformations and control flow. Each wraps a draft's outermost function in a new one."""

from __future__ import annotations

from jax_tenon.tools.conformance.fuzz.accuracy.draft import Draft, Input
from jax_tenon.tools.conformance.fuzz.program import as_tuple

# A loop that the program itself writes is a running total, so it must be short.
BATCH_SIZES = (2, 2, 3, 4, 8, 13)


def _batched(d: Draft, size: int) -> list[Input]:
    """Gives the first input a leading axis, and at times others."""
    chosen = [x for x in d.inputs if x is d.inputs[0] or (x.batchable and d.chance(0.5))]
    for x in chosen:
        x.shape = (size, *x.shape)
    return chosen


def _call(d: Draft, replaced: dict[str, str] | None = None) -> str:
    return f"{d.outermost}({', '.join((replaced or {}).get(x.name, x.name) for x in d.inputs)})"


def vmap(d: Draft, size: int) -> None:
    if not d.vmappable:
        return stacking_scan(d, size)
    chosen = _batched(d, size)
    d.define(
        f"jax.vmap({d.outermost}, {as_tuple([0 if x in chosen else None for x in d.inputs])})({d.parameters})"
    )


def stacking_scan(d: Draft, size: int) -> None:
    names = [x.name for x in _batched(d, size)]
    call = _call(d, {name: f"row[{i}]" for i, name in enumerate(names)})
    options = f"reverse={d.chance(0.3)}, unroll={d.one_of(1, 1, 2)}"
    d.define(f"lax.scan(lambda _, row: (None, {call}), None, {as_tuple(names)}, {options})[1]")


def summing_scan(d: Draft, size: int) -> None:
    names = [x.name for x in _batched(d, size)]
    first = d.let(_call(d, {name: f"{name}[0]" for name in names}))
    call = _call(d, {name: f"row[{i}]" for i, name in enumerate(names)})
    d.running = None
    d.define(f"lax.scan(lambda total, row: (total + {call}, None), {first}, {as_tuple(names)})[0]")


def fori_loop(d: Draft, size: int) -> None:
    """The reduction depends on the counter, so that it stays inside the loop."""
    x, d.running = d.inputs[0].name, None
    call = _call(d, {x: f"jnp.where(i > 0, {x}, 0)"})
    d.define(f"lax.fori_loop(1, {size}, lambda i, total: total + {call}, {_call(d)})")


def cond(d: Draft) -> None:
    first = d.inputs[0]
    taken = f"{first.name}[{', '.join('0' * len(first.shape))}].real >= 0"
    d.define(f"lax.cond({taken}, {d.outermost}, lambda *xs: -{d.outermost}(*xs), {d.parameters})")


def grad(d: Draft) -> None:
    """With respect to an input, or to a gain on it, whose gradient is one more long sum."""
    if not d.smooth:
        return
    x = d.one_of(*d.smooth)
    d.smooth, d.running = [], None
    if d.is_narrow:
        d.body.append(f"result, pull_back = jax.vjp(lambda {x.name}: {_call(d)}, {x.name})")
        return d.define("pull_back(jnp.ones_like(result))[0]")
    loss = d.one_of("{}.sum()", "{}.mean()", "jnp.square({}).mean()") + ".real" * d.is_complex
    if d.stored != d.dtype or d.chance(0.6):
        gain = f"jnp.ones({d.one_of((), (), x.shape[-1:])}, jnp.{d.dtype})"
        call = _call(d, {x.name: f"gain * {x.name}.astype(gain.dtype)"})
        return d.define(f"jax.grad(lambda gain: {loss.format(call)})({gain})")
    d.define(f"jax.grad(lambda {x.name}: {loss.format(_call(d))})({x.name})")
