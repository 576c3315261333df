"""Checks that exactly the named backends are installed, and uses each as far as it goes with no hardware.

tools/check-backends runs this.
"""

import sys
from importlib.metadata import entry_points

import jax
import jax.numpy as jnp
import numpy as np

from jax_tenon.compiler import compilation as compiler
from jax_tenon.executable import format as program_format
from jax_tenon.runtime import installed

MLP_SHAPES = (512, 1024), (1024, 32768), (32768, 1024)
TARGETS = {
    "oneapi": "device=0xe223;ip=20.2.0;subgroup=16;threads=1024;shared=131072;units=32;dpas=1;f64=1;"
    "argument_bytes=2048",
    "rocm": "chip=gfx942;units=304;shared=65536",
}


def stablehlo(function, *shapes):
    traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
    return traced.lower(lowering_platforms=("tpu",)).as_text().encode()


def use(name, backend):
    if name in TARGETS:
        compiled = compiler.compile_program(backend, stablehlo(lambda x: x + x, (64,)), TARGETS[name])
        assert program_format.decode(compiled).objects
        return "compiles"
    if name == "tpu":
        code = stablehlo(lambda x, up, down: jax.nn.relu(x @ up) @ down, *MLP_SHAPES)
        assert b"tpu_custom_call" in backend.rewrite(code, "TPU7x").code
        return "rewrites"
    x = jax.device_put(np.arange(4, dtype=np.float32), jax.devices(f"tenon_{name}")[0])
    total = jax.jit(lambda x: x @ x)(x)
    assert total.item() == 14 and f"tenon_{name}" in total.device.client.platform_version
    return "runs"


def main(names):
    reports = installed.report_backends()
    assert [report.name for report in reports] == sorted(names), reports
    assert all(report.failed_stage in (None, "hardware") for report in reports), reports
    # Without the CPU backend, JAX has its stock CPU back.
    assert ("tenon" in jax.devices("cpu")[0].client.platform_version) == ("cpu" in names)
    entries = entry_points(group="jax_tenon.backends")
    print(", ".join(f"{name} {use(name, entries[name].load()())}" for name in names))


if __name__ == "__main__":
    main(sys.argv[1:])
