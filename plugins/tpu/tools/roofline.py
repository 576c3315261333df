"""Measures the share of the roofline that Tenon's kernels and stock JAX reach on this machine's TPUs.

    python plugins/tpu/tools/roofline.py

It runs one Qwen3-Coder expert on one device, and a whole layer with 20 experts on each device. Results are
compared first. The roofline is the least time that the busiest device needs for its arithmetic or for its
HBM traffic. The all-reduce is timed, but the roofline allows nothing for it.
"""

import argparse
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from qwen_report import AXIS, QWEN, Shape, operand_shapes, ragged_layer, tenon_layer

from jax_tenon_tpu import hardware
from jax_tenon_tpu.chips import Chip, chip_of, standin_chip
from jax_tenon_tpu.kernels.dense import dense_mlp
from jax_tenon_tpu.kernels.mlp import Mlp, Weight

TINY = Shape(hidden=32, width=48, experts=4, top=2)
# Both sides round to bfloat16, in different places.
TOLERANCE = 0.03
# Batches in one dense program, so that a call outlasts its dispatch.
BATCHES = 8


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    tenon: Callable[..., Any]
    stock: Callable[..., Any]
    operands: Sequence[Any]
    roofline_seconds: float


def roofline_seconds(chip: Chip, shape: Shape, *, tokens: int, rows: int, experts: int) -> float:
    """For one device that takes `rows` rows through `experts` experts, for `tokens` tokens."""
    weights = 3 * shape.hidden * shape.width
    moved = 2 * (experts * weights + 2 * tokens * shape.hidden)
    return max(2 * rows * weights / chip.bf16_flops, moved / chip.hbm_bytes_per_second)


def random_like(seed: int, like: jax.ShapeDtypeStruct, deviation: float) -> Any:
    def make() -> jax.Array:
        # In float32, since the few bits of a bfloat16 sample give it a mean that long sums would magnify.
        return (deviation * jax.random.normal(jax.random.key(seed), like.shape)).astype(like.dtype)

    return jax.jit(make, out_shardings=like.sharding)()


def random_weights(shapes: Sequence[jax.ShapeDtypeStruct]) -> list[Any]:
    return [random_like(seed, like, like.shape[-2] ** -0.5) for seed, like in enumerate(shapes)]


def dense_case(chip: Chip, shape: Shape, tokens: int, batches: int) -> Case:
    device = jax.NamedSharding(Mesh(np.array(jax.local_devices()[:1]), (AXIS,)), jax.P())
    array = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16, sharding=device)
    up, down = array((shape.hidden, shape.width)), array((shape.width, shape.hidden))
    inputs = [random_like(10 + batch, array((tokens, shape.hidden)), 1) for batch in range(batches)]

    def combine(up: jax.Array, gate: jax.Array) -> jax.Array:
        return jax.nn.silu(gate) * up

    def tenon(inputs: Any, gate: Any, up: Any, down: Any) -> Any:
        mlp, interpret = Mlp(Weight(up), Weight(down), Weight(gate)), standin_chip() is not None
        return [dense_mlp(x, mlp, combine, chip=chip, out_dtype=x.dtype, interpret=interpret) for x in inputs]

    def stock(inputs: Any, gate: Any, up: Any, down: Any) -> Any:
        return [combine(x @ up, x @ gate) @ down for x in inputs]

    seconds = batches * roofline_seconds(chip, shape, tokens=tokens, rows=tokens, experts=1)
    name = f"dense, {batches} x {tokens} tokens"
    return Case(name, tenon, stock, [inputs, *random_weights([up, up, down])], seconds)


def layer_case(chip: Chip, shape: Shape, tokens: int, mesh: Mesh) -> Case:
    x, routing, _, *weights = operand_shapes(mesh, shape, tokens)
    rng = np.random.default_rng(0)
    choices = rng.random((tokens, shape.experts)).argsort()[:, : shape.top].astype(np.int32)
    shares = rng.dirichlet(np.ones(shape.top), tokens).astype(np.float32)
    loads = np.bincount(choices.ravel(), minlength=shape.experts).reshape(mesh.size, -1)
    seconds = max(
        roofline_seconds(chip, shape, tokens=tokens, rows=int(load.sum()), experts=int((load > 0).sum()))
        for load in loads
    )
    placed = jax.device_put((choices, shares), routing.sharding)
    operands = [random_like(10, x, 1), *placed, *random_weights(weights)]
    return Case(f"layer, {tokens} tokens", tenon_layer(mesh), ragged_layer(mesh), operands, seconds)


def cases(chip: Chip) -> Iterator[Case]:
    if standin_chip():
        yield dense_case(chip, TINY, 8, batches=1)
        yield layer_case(chip, TINY, 8, Mesh(np.array(jax.local_devices()[:1]), (AXIS,)))
        return
    mesh = Mesh(np.array(jax.local_devices()), (AXIS,))
    for tokens in 128, 1024, 4096:
        yield dense_case(chip, QWEN, tokens, BATCHES)
    for tokens in 16, 256, 4096:
        yield layer_case(chip, dataclasses.replace(QWEN, experts=20 * mesh.size), tokens, mesh)


def difference(result: Any, expected: Any) -> float:
    """The largest relative error of any token."""
    result, expected = (np.asarray(jax.device_get(side), np.float32) for side in (result, expected))
    return float((np.linalg.norm(result - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


def seconds_for_each_call(function: Callable[..., Any], operands: Sequence[Any], calls: int = 20) -> float:
    """The median of five rounds. Calls are queued, so that dispatch overlaps the work."""
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*operands)
        jax.block_until_ready(result)
        rounds.append((time.perf_counter() - start) / calls)
    return float(np.median(rounds))


def find_chip() -> Chip:
    if chip := standin_chip():
        print(f"This is the stand-in for a {chip.name}: tiny shapes, and nothing is timed.")
        return chip
    if missing := hardware.missing_hardware():
        sys.exit(f"Nothing was measured: this needs a TPU. {missing}")
    # On JAX's own backend, since Tenon's would fuse the stock programs too. The kernels are called directly.
    jax.config.update("jax_platforms", "tpu")
    kind = jax.local_devices()[0].device_kind
    print(f"{jax.local_device_count()} x {kind}, jax {jax.__version__}")
    return chip_of(kind) or sys.exit(f"Nothing was measured: Tenon has no kernels for a {kind}.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for case in cases(find_chip()):
        functions = {"Tenon": jax.jit(case.tenon), "stock": jax.jit(case.stock)}
        error = difference(*(function(*case.operands) for function in functions.values()))
        if not error <= TOLERANCE:
            sys.exit(f"{case.name}: Tenon and stock JAX differ by {error:.1%}, so it was not timed.")
        print(f"{case.name}: results agree to {error:.1%}", flush=True)
        if standin_chip():
            continue
        for name, function in functions.items():
            seconds = seconds_for_each_call(function, case.operands)
            print(f"  {name}: {seconds * 1e6:,.0f} us, {case.roofline_seconds / seconds:.0%} of the roofline")


if __name__ == "__main__":
    main()
