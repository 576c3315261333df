"""Writes real inputs for each fuzzer to start from: seeds.py FOLDER"""

import hashlib
import os
import sys
from pathlib import Path

os.environ.update(JAX_PLATFORMS="tenon_cpu", TENON_CACHE="off")

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import xla_client

from jax_tenon.executable import format as program_format
from jax_tenon.runtime import inspection


def calls_in_loops(x):
    def body(x):
        return jax.lax.cond(x[0] > 0, lambda: jax.pure_callback(np.cos, x, x), lambda: x * x)

    return jax.lax.while_loop(lambda x: x[0] > 2, body, jax.lax.fori_loop(0, 3, lambda _, x: body(x), x))


def save(parser, data):
    folder = Path(sys.argv[1], parser)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)


with inspection.record_runs() as runs:
    for function in (jnp.tanh, calls_in_loops, lambda x: jnp.linalg.eig(jnp.diag(x) + np.eye(4))):
        jax.jit(function)(np.ones(4, np.float32))
for run in runs:
    save("program", run.encoded_program)
    for code in program_format.decode(run.encoded_program).objects:
        save("elf", code)

saved = (Path(__file__).parents[3] / "tests/runtime/data/version1.tenon").read_bytes()
save("saved", saved)
save("saved", b"TENONENT" + saved[8:])

options = xla_client.CompileOptions()
options.device_assignment = xla_client.DeviceAssignment.create(np.array([[1]]))
save("messages", options.SerializeAsString())
save("messages", xla_client.get_topology_for_devices(jax.devices()).serialize())
