"""Prints the share of matrix slots that libtpu fills, for the dense kernel and for XLA's products.

    plugins/tpu/tools/with-libtpu python plugins/tpu/tools/bundle_report.py

It compiles one gated bfloat16 MLP for 7x. The figures are static, and leave out waits for HBM.

    Cycles  the whole program, with each loop body once, before libtpu folds idle cycles away
    Final   the same in the final bundles
    Worst   the worst block of products in the final bundles, charged with all the code outside such blocks
"""

import argparse
import dataclasses
import functools
import itertools
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from jax_tenon_tpu.chips import IRONWOOD
from jax_tenon_tpu.kernels.dense import dense_mlp
from jax_tenon_tpu.kernels.mlp import Mlp, Weight

HIDDEN, INNER = 6144, 2560  # one expert of Qwen3-Coder-480B
# The line of a bundle that a jump lands on, or that jumps.
BOUNDARY = re.compile(r"^\s*(0x[0-9a-f]+|0) *(?:[A-Z]{2}:|:.*\bsbr\.)", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Figures:
    program: str
    busy_slots: int
    cycles: float
    final: float
    worst: float


def combine(up: jax.Array, gate: jax.Array) -> jax.Array:
    return up * jax.nn.silu(gate)


def unfused(x: jax.Array, mlp: Mlp) -> jax.Array:
    assert mlp.gate is not None
    return combine(x @ mlp.up.values, x @ mlp.gate.values) @ mlp.down.values


def compile_programs(tokens: int, kernel_only: bool) -> None:
    mesh = jax.sharding.Mesh(topologies.get_topology_desc("tpu7x:2x2x1", "tpu").devices[:1], ("device",))
    array = functools.partial(
        jax.ShapeDtypeStruct, dtype=jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P())
    )
    up, down = Weight(array((HIDDEN, INNER))), Weight(array((INNER, HIDDEN)))
    fused = functools.partial(dense_mlp, combine=combine, chip=IRONWOOD, out_dtype=jnp.bfloat16)
    with jax.set_mesh(mesh):
        for function in [fused] if kernel_only else [fused, unfused]:
            jax.jit(function).lower(array((tokens, HIDDEN)), Mlp(up, down, up)).compile()


def read_profile(path: Path) -> tuple[int, list[int]]:
    """The matrix slots of a bundle, and how many are busy in each."""
    _, units, capacities, _, *bundles = path.read_text().splitlines()
    column = units.split(", ").index("MATMUL")
    return int(capacities.split()[column]), [int(bundle.split()[column]) for bundle in bundles]


def measure(dump: Path) -> list[Figures]:
    """The figures of every program in the dump that multiplies matrices."""
    found = []
    for path in sorted(dump.glob("*-final_hlo-static-per-bundle-utilization.txt")):
        prefix = re.sub(r"-\d+-final_hlo.*", "", path.name)
        slots, final = read_profile(path)
        if not any(final) or prefix.endswith("-TLP"):  # the top level repeats its callees
            continue
        _, cycles = read_profile(
            next(dump.glob(f"{prefix}-*-pre-delay_hlo-static-per-bundle-utilization.txt"))
        )
        listing = next(dump.glob(f"{prefix}-*[0-9]-final_bundles.txt")).read_text()
        cuts = [0, *(int(address, 16) for address in BOUNDARY.findall(listing)), len(final)]
        blocks = [final[start:stop] for start, stop in itertools.pairwise(cuts) if any(final[start:stop])]
        outside = len(final) - sum(map(len, blocks))
        found.append(
            Figures(
                program=prefix.split("-", 1)[1],
                busy_slots=sum(cycles),
                cycles=sum(cycles) / (slots * len(cycles)),
                final=sum(final) / (slots * len(final)),
                worst=min(sum(block) / (slots * (len(block) + outside)) for block in blocks),
            )
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--kernel-only", action="store_true", help="leave out XLA's products")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if "--remote_coredump_socket_name" not in os.environ.get("LIBTPU_INIT_ARGS", ""):
        sys.exit("Run this through plugins/tpu/tools/with-libtpu.")
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program leaves no dump
    with tempfile.TemporaryDirectory() as dump:
        os.environ["LIBTPU_INIT_ARGS"] += f" --xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
        compile_programs(arguments.tokens, arguments.kernel_only)
        found = measure(Path(dump))
    if arguments.json:
        print(json.dumps([dataclasses.asdict(figures) for figures in found]))
        return
    print(f"{'Program':32}{'Cycles':>8}{'Final':>8}{'Worst':>8}")
    for figures in found:
        print(f"{figures.program:32}{figures.cycles:8.1%}{figures.final:8.1%}{figures.worst:8.1%}")


if __name__ == "__main__":
    main()
