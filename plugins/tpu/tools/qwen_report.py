"""Compiles a Qwen3-Coder-480B layer for eight Ironwood devices, and prints what libtpu made of it.

    .venv/bin/python plugins/tpu/tools/qwen_report.py

It needs no TPU and runs nothing: every figure is static. It starts itself again inside `with-libtpu`.
"""

import argparse
import dataclasses
import functools
import importlib
import logging
import os
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_tenon_tpu import expert_parallel_mlp

TOOLS = Path(__file__).resolve().parent
ROOT = TOOLS.parents[2]
TOKAMAX = "tokamax==0.0.18"
TOKAMAX_VENV = ROOT / "build" / f"{TOKAMAX.replace('==', '-')}-{sys.implementation.cache_tag}"
AXIS = "experts"


@dataclasses.dataclass(frozen=True)
class Shape:
    hidden: int
    width: int
    experts: int
    top: int


QWEN = Shape(hidden=6144, width=2560, experts=160, top=8)


def operand_shapes(mesh: Mesh, shape: Shape, tokens: int) -> list[jax.ShapeDtypeStruct]:
    """The tokens, choices, routing weights, gate, up and down."""

    def array(sizes: tuple[int, ...], dtype: Any, *axes: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    routing = [array((tokens, shape.top), dtype) for dtype in (jnp.int32, jnp.float32)]
    up = array((shape.experts, shape.hidden, shape.width), jnp.bfloat16, AXIS)
    down = array((shape.experts, shape.width, shape.hidden), jnp.bfloat16, AXIS)
    return [array((tokens, shape.hidden), jnp.bfloat16), *routing, up, up, down]


def tenon_layer(mesh: Mesh) -> Callable[..., Any]:
    def layer(x: Any, choices: Any, shares: Any, gate: Any, up: Any, down: Any) -> Any:
        return expert_parallel_mlp(x, choices, shares, gate=gate, up=up, down=down, mesh=mesh, axis_name=AXIS)

    return layer


def ragged_layer(mesh: Mesh, product: Callable[..., Any] = lax.ragged_dot) -> Callable[..., Any]:
    """The same layer as it is usually written: sort, three grouped products, unsort, `psum`."""

    def on_device(x: Any, choices: Any, shares: Any, gate: Any, up: Any, down: Any) -> Any:
        experts = len(up)
        local = choices - lax.axis_index(AXIS) * experts
        ours = (local >= 0) & (local < experts)
        keys = jnp.where(ours, local, experts).ravel()
        order = jnp.argsort(keys)
        sizes = (keys == jnp.arange(experts)[:, None]).sum(1, dtype=jnp.int32)
        rows = x[order // choices.shape[1]]
        rows = product(jax.nn.silu(product(rows, gate, sizes)) * product(rows, up, sizes), down, sizes)
        rows = rows[jnp.argsort(order)].reshape(*choices.shape, -1)
        total = jnp.where(ours[..., None], rows * shares[..., None], 0).sum(1)
        return lax.psum(total.astype(x.dtype), AXIS)

    specs = (PartitionSpec(),) * 3 + (PartitionSpec(AXIS),) * 3
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)


def tokamax_layer(mesh: Mesh) -> Callable[..., Any]:
    site.addsitedir(str(_tokamax_packages()))
    tokamax = importlib.import_module("tokamax")

    # It warns at length that it has no tuned tiles for these shapes.
    logging.getLogger("absl").setLevel(logging.ERROR)
    return ragged_layer(mesh, functools.partial(tokamax.ragged_dot, implementation="mosaic_tpu_v2"))


LAYERS: dict[str, Callable[[Mesh], Any]] = {
    "tenon": tenon_layer,
    "ragged_dot": ragged_layer,
    "tokamax": tokamax_layer,
}


def _tokamax_packages() -> Path:
    return Path(sysconfig.get_path("purelib", vars={"base": str(TOKAMAX_VENV)}))


def _install_tokamax() -> None:
    """Into a venv that sees this one's packages, so that only what is missing is added."""
    if (TOKAMAX_VENV / "installed").exists():
        return
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", TOKAMAX_VENV], check=True)
    (_tokamax_packages() / "checkout.pth").write_text(sysconfig.get_path("purelib") + "\n")
    pip = [sys.executable, "-m", "pip", "--python", str(TOKAMAX_VENV / "bin/python"), "install", "--quiet"]
    options = ["--no-compile", "--constraint", str(ROOT / "tools/requirements.lock")]
    subprocess.run([*pip, *options, TOKAMAX], check=True, stdout=sys.stderr)
    (TOKAMAX_VENV / "installed").touch()


def mesh_of(topology: str) -> Mesh:
    return Mesh(np.array(topologies.get_topology_desc(topology, "tpu").devices), (AXIS,))


def static_figures(function: Callable[..., Any], *operands: Any) -> dict[str, int | str]:
    """libtpu refuses a kernel that overflows VMEM, so having figures at all shows that it fits."""
    compiled: Any = jax.jit(function).lower(*operands).compile()
    text = compiled.as_text()
    kernels = [line for line in text.splitlines() if 'custom_call_target="tpu_custom_call"' in line]
    used = re.findall(r'"used_scoped_memory_configs":\[\{"memory_space":"1"[^}]*"size":"(\d+)"', str(kernels))
    return {
        "kernels": len(kernels),
        "all-reduces": len(re.findall(r" all-reduce(?:-start)?\(", text)),
        "all-to-alls": len(re.findall(r"all-to-all(?:-start)?\(", text)),
        "kernel VMEM": max(map(int, used), default=0) or "-",
        "HBM scratch": compiled.memory_analysis().temp_size_in_bytes,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 256, 4096])
    parser.add_argument("--layers", choices=list(LAYERS), nargs="+", default=list(LAYERS))
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.tokens) < 1:
        parser.error("--tokens must be positive")
    if not options.isolated:
        if "tokamax" in options.layers:
            _install_tokamax()
        command = [str(TOOLS / "with-libtpu"), "python", __file__, "--isolated", *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | {"STANDIN_TPU": ""}, check=False).returncode

    mesh = mesh_of("tpu7x:2x2x1")
    for index, (tokens, name) in enumerate((t, name) for t in options.tokens for name in options.layers):
        figures = static_figures(LAYERS[name](mesh), *operand_shapes(mesh, QWEN, tokens))
        row = {"tokens": tokens, "layer": name, **figures}
        if not index:
            print("Static figures for each device. Sizes are in bytes.\n" + "".join(f"{k:>15}" for k in row))
        print("".join(f"{v:>15,}" if isinstance(v, int) else f"{v:>15}" for v in row.values()), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
