"""Optimises an X gate on a damped transmon from many starts at once, and checks the best pulse in QuTiP.

python examples/transmon_pulse.py [--full] [--compare] [--plot FILE]
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import qutip
from matplotlib.figure import Figure

import beside_stock
from transmon import LEVELS, Model, model_in_jaxquantum, model_in_qutip

# Times are in ns, and frequencies in GHz.
SLICES, SLICE_TIME, MAX_RABI_FREQUENCY = 32, 0.25, 0.15
LIFETIME, DEPHASING_TIME = 50e3, 80e3
TAYLOR_ORDER, SQUARINGS = 7, 3  # good to 1e-8 while the norm of the exponent is below 2
HARMONICS = 6
SINES = np.sin(np.pi * np.outer(np.arange(SLICES) + 0.5, np.arange(1, HARMONICS + 1)) / SLICES)
# The corners of a regular tetrahedron on the Bloch sphere: a mean over them is the mean over all states.
PROBES = np.array([[1, 0], *([3**-0.5, (2 / 3) ** 0.5 * np.exp(2j * np.pi * k / 3)] for k in range(3))])
STARTS, TARGETS = (np.pad(x, ((0, 0), (0, LEVELS - 2))) for x in (PROBES, PROBES[:, ::-1]))
TOLERANCE, WORST_INFIDELITY = 1e-6, 1e-3

Product = Callable[[jax.Array, jax.Array], jax.Array]


def summed(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, in the form that stock JAX runs faster on small matrices."""
    return (a[..., None] * b[..., None, :, :]).sum(-2)


def by_eigh(h: jax.Array, product: Product) -> jax.Array:
    energies, vectors = jnp.linalg.eigh(h)
    return product(vectors * jnp.exp(-1j * energies)[..., None, :], vectors.conj().mT)


def by_products(h: jax.Array, product: Product) -> jax.Array:
    """A Taylor series for a fraction of the exponent, squared back up."""
    terms = [(-1j / 2**SQUARINGS) ** n / math.factorial(n) for n in range(TAYLOR_ORDER + 1)]
    u: jax.Array = terms[-1] * h + terms[-2] * jnp.eye(LEVELS)
    for term in terms[-3::-1]:
        u = product(h, u) + term * jnp.eye(LEVELS)
    for _ in range(SQUARINGS):
        u = product(u, u)
    return u


WAYS = {"eigh": by_eigh, "products": by_products}  # each gives exp(-ih)


def amplitudes(knobs: jax.Array) -> jax.Array:
    """The Rabi frequencies of both quadratures in each slice. They are smooth, and bounded."""
    return MAX_RABI_FREQUENCY * jnp.tanh(SINES @ knobs)


def drives(model: Model) -> list[Any]:
    return [np.pi * (model.lower.dag() + model.lower), 1j * np.pi * (model.lower.dag() - model.lower)]


def damping(model: Model, time: float) -> Callable[[jax.Array], jax.Array]:
    """What the jumps alone do to density matrices in a short time, to first order."""
    fall, dephase = (jump.data.real for jump in model.jumps(LIFETIME, DEPHASING_TIME))
    loss, rates, phases = jnp.diag(fall.T @ fall + dephase.T @ dephase), jnp.diag(fall, 1), jnp.diag(dephase)
    kept = 1 + time * (jnp.outer(phases, phases) - (loss[:, None] + loss) / 2)
    fallen = time * jnp.outer(rates, rates)
    return lambda rho: kept * rho + jnp.pad(fallen * rho[:, 1:, 1:], ((0, 0), (0, 1), (0, 1)))


def infidelity(way: str, for_stock: bool, model: Model, knobs: jax.Array) -> jax.Array:
    """One less the average gate fidelity. Each slice's rotation lies between two halves of its damping.

    Stock JAX is faster if products are written as sums, and all the rotations are made before the loop.
    """
    product, (x, y) = summed if for_stock else jnp.matmul, drives(model)
    damp = damping(model, SLICE_TIME)

    def rotation(pair: jax.Array) -> jax.Array:
        return WAYS[way]((model.drift.data + pair[0] * x.data + pair[1] * y.data) * SLICE_TIME, product)

    def step(rho: jax.Array, piece: jax.Array) -> tuple[jax.Array, None]:
        u = piece if for_stock else rotation(piece)
        return damp(product(product(u, rho), u.conj().T)), None

    pieces = jax.vmap(rotation)(amplitudes(knobs)) if for_stock else amplitudes(knobs)
    rho: jax.Array = damping(model, SLICE_TIME / 2)(STARTS[:, :, None] * jnp.conj(STARTS)[:, None])
    rho = damping(model, -SLICE_TIME / 2)(jax.lax.scan(step, rho, pieces)[0])
    return 1 - jnp.sum(rho * (TARGETS.conj()[:, :, None] * TARGETS[:, None])).real / len(TARGETS)


class Search(NamedTuple):
    pulse: Any
    infidelity: Any
    history: Any  # the infidelity before each step


def optimise(way: str, for_stock: bool, steps: int, model: Model, knobs: jax.Array) -> Search:
    loss = partial(infidelity, way, for_stock, model)
    adam = optax.adam(optax.cosine_decay_schedule(0.05, steps))

    def step(state: Any, _: None) -> tuple[Any, jax.Array]:
        knobs, moments = state
        value, slope = jax.value_and_grad(loss)(knobs)
        change, moments = adam.update(slope, moments)
        return (knobs + change, moments), value

    (knobs, _), history = jax.lax.scan(step, (knobs, adam.init(knobs)), length=steps)
    return Search(amplitudes(knobs), loss(knobs), history)


Runs = dict[str, tuple[Search, beside_stock.Timing]]


def search(steps: int, knobs: np.ndarray, for_stock: bool = False, sharded: bool = False) -> Runs:
    """Optimises from every start, in each way."""
    runs, each = {}, jax.P("starts")
    for way in WAYS:
        run = jax.vmap(partial(optimise, way, for_stock, steps), (None, 0))
        if sharded:
            mesh = jax.sharding.Mesh(np.array(jax.devices()), "starts")
            run = jax.shard_map(run, mesh=mesh, in_specs=(jax.P(), each), out_specs=each, check_vma=False)
        is_brief = way == "products" and (for_stock or beside_stock.is_tenon())
        runs[way] = beside_stock.timed(run, model_in_jaxquantum(), knobs, repeats=3 if is_brief else 1)
    return runs


def search_in_each_form(steps: int, knobs: np.ndarray) -> dict[str, Runs]:
    return {
        "same code": search(steps, knobs),
        "stock's rewritten": search(steps, knobs, for_stock=True),
        "stock's rewritten and sharded": search(steps, knobs, for_stock=True, sharded=True),
    }


def compare(ours: Runs, steps: int, knobs: np.ndarray) -> None:
    devices = math.gcd(len(os.sched_getaffinity(0)), len(knobs))
    with mock.patch.dict(os.environ, JAX_NUM_CPU_DEVICES=str(devices)):
        stock = beside_stock.on_stock(search_in_each_form, steps, knobs)
    for way, (found, timing) in ours.items():
        for form, runs in stock.items():
            theirs, their_timing = runs[way]
            beside_stock.print_ratio(f"{way}, {form}", timing, their_timing)
            if not np.allclose(theirs.history[:, :10], found.history[:, :10], rtol=0, atol=TOLERANCE):
                sys.exit("Stock JAX's first steps differ from Tenon's.")


def infidelity_in_qutip(pulse: np.ndarray) -> float:
    """From the exponential of each slice's whole Liouvillian."""
    model, channel = model_in_qutip(), qutip.to_super(qutip.qeye(LEVELS))
    (x, y), jumps = drives(model), model.jumps(LIFETIME, DEPHASING_TIME)
    for i, q in pulse:
        channel = (qutip.liouvillian(model.drift + i * x + q * y, jumps) * SLICE_TIME).expm() @ channel
    ends = (channel(qutip.Qobj(start).proj()) for start in STARTS)
    return 1 - float(np.mean([qutip.expect(end, qutip.Qobj(to)).real for end, to in zip(ends, TARGETS)]))


def plot(found: Search, path: Path) -> None:
    figure, best = Figure(figsize=(9, 3.2), layout="constrained"), found.infidelity.argmin()
    left, right = figure.subplots(1, 2)
    steps = np.linspace(0, found.history.shape[1] - 1, 40).astype(int)
    left.semilogy(steps, found.history[:, steps].T, color="0.75", linewidth=0.5)
    left.semilogy(steps, found.history[best, steps])
    left.set(title=f"{len(found.history)} starts", xlabel="Step of Adam", ylabel="Average gate infidelity")
    for values, label in zip(found.pulse[best].T, ("In phase", "Quadrature"), strict=True):
        right.stairs(1e3 * values, SLICE_TIME * np.arange(SLICES + 1), label=label)
    right.set(title="The best pulse", xlabel="Time (ns)", ylabel="Rabi frequency (MHz)")
    right.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def check(way: str, found: Search, most: float) -> None:
    best = found.infidelity.argmin()
    ours, expected = found.infidelity[best], infidelity_in_qutip(found.pulse[best])
    print(
        f"{way}: the median infidelity fell from {np.median(found.history[:, 0]):.2f} to "
        f"{np.median(found.infidelity):.2e}. The best is {ours:.4e}, and in QuTiP {expected:.4e}."
    )
    if not (abs(ours - expected) < TOLERANCE and ours < most):
        sys.exit(f"The two should be within {TOLERANCE} of each other, and below {most}.")


def main() -> None:
    parser = beside_stock.parser(__doc__)
    parser.add_argument("--starts", type=int, help="how many random pulses to start from")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the search in an .svg, .png or .pdf")
    options = parser.parse_args()
    starts, steps = (64, 200) if options.full else (32, 100)
    starts = starts if options.starts is None else options.starts
    if starts < 1:
        parser.error("--starts must be at least 1")
    if options.plot and not (
        options.plot.suffix in (".svg", ".png", ".pdf") and options.plot.parent.is_dir()
    ):
        parser.error("--plot must name an .svg, .png or .pdf file in a folder that exists")
    beside_stock.require_tenon()

    print(f"An X gate in {SLICES * SLICE_TIME:g} ns: {starts} starts, {steps} steps of Adam each")
    knobs = np.random.default_rng(0).normal(0, 0.3, (starts, HARMONICS, 2))
    runs = search(steps, knobs)
    for way, (found, _) in runs.items():
        check(way, found, WORST_INFIDELITY if options.starts is None else 1)  # a few starts may all stall
    print(", ".join(f"{way} took {timing.running:.3g} s" for way, (_, timing) in runs.items()), flush=True)
    if options.plot:
        plot(runs["products"][0], options.plot)
    if options.compare:
        compare(runs, steps, knobs)


if __name__ == "__main__":
    main()
