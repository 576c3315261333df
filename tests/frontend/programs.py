"""Hands StableHLO to Tenon as it is, without JAX's lowering."""

import os
import uuid
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import xla_client

from jax_tenon.compiler.frontend.module import read_program


def read(text):
    return read_program(text.encode())


def run(code, *arguments):
    """Runs text or bytecode. jaxlib rewrites what it passes on, so the frontend is given the original."""
    device = jax.devices()[0]
    source = read(code) if isinstance(code, str) else read_program(code)
    with (
        mock.patch.dict(os.environ, TENON_CACHE="off"),
        mock.patch("jax_tenon.compiler.compilation.read_program", return_value=source) as frontend,
    ):
        executable = device.client.compile_and_load(
            _signature(source.graph), xla_client.DeviceList((device,))
        )
    frontend.assert_called_once()
    return [np.asarray(x) for x in executable.execute([jax.device_put(x) for x in arguments])]


def _signature(graph):
    """A new program with the graph's types."""
    parameters, results = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype.numpy) for x in side]
        for side in (graph.parameters, graph.results)
    )
    lowered = jax.jit(lambda *_: [jnp.zeros_like(x) for x in results], keep_unused=True).lower(*parameters)
    return lowered.as_text().replace("module @", f"module @m{uuid.uuid4().hex}")


def main(parameters, results, body):
    """A module whose body ends by defining %r. `results` is a type, or a list of them."""
    types = [results] if isinstance(results, str) else results
    names = "%r" if len(types) == 1 else ", ".join(f"%r#{i}" for i in range(len(types)))
    listed = ", ".join(types)
    return f"func.func @main({parameters}) -> ({listed}) {{\n{body}\nreturn {names} : {listed}\n}}"
