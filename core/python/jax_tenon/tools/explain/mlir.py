"""Runs StableHLO on generated inputs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jaxlib import xla_client

from jax_tenon.api.errors import TenonError
from jax_tenon.compiler.frontend.module import read_program
from jax_tenon.compiler.graph.ops import Shape
from jax_tenon.tools.explain.quantities import size

_MAX_RUNS = 20
_PERIOD = 65521  # of the inputs. Drawing every element of a large one would take longer than the run.


def tenon_device() -> Any:
    """JAX's default device if that is Tenon's, or else the first that is."""
    try:
        clients = [backend.get_backend(), *backend.backends().values()]
    except RuntimeError as error:
        raise TenonError(f"JAX cannot start: {error}") from None
    for client in clients:
        if "tenon" in client.platform_version:
            return client.local_devices()[0]
    raise TenonError("JAX has no Tenon platform here. `tenon doctor` says why.")


def _generated(element: str, shape: Shape, random: np.random.Generator) -> np.ndarray:
    """Floats in (0, 1], which every function accepts, and integers that are small enough to be indices."""
    if element == "token":
        return np.zeros(0, np.bool_)
    dtype = np.dtype(element)
    if dtype == np.bool_ or "int" in element:
        values: np.ndarray = random.integers(0, 2 if element in ("bool", "int2", "uint2") else 8, _PERIOD)
    else:
        values = 1 - random.random(_PERIOD)
    return np.resize(values.astype(dtype), shape)


def _load(code: bytes, device: Any) -> Callable[[], None]:
    source = read_program(code)
    devices, options = xla_client.DeviceList((device,)), backend.get_compile_options(1, 1)
    executable = device.client.compile_and_load(code, devices, options)
    needed = sum(math.prod(x.shape) * x.dtype.size for x in source.graph.parameters)
    # They are made on the host and then copied, and the device's memory may be the host's.
    if 2 * needed > (device.memory_stats() or {}).get("bytes_limit", math.inf):
        raise MemoryError(f"its inputs take {size(needed)}, over half of the device's memory")
    random = np.random.default_rng(0)
    inputs = [_generated(x.dtype.name, x.shape, random) for x in source.graph.parameters]
    kept = {i: jax.device_put(x, device) for i, x in enumerate(inputs) if i not in source.donations}

    def run() -> None:
        given = [kept[i] if i in kept else jax.device_put(x.copy(), device) for i, x in enumerate(inputs)]
        jax.block_until_ready(executable.execute(given))

    return run


def run_mlir(code: bytes, device: Any, seconds: float, least_runs: int = 1) -> None:
    """Runs the program again and again for about this long."""
    try:
        with jax.enable_x64(True):
            run, runs = _load(code, device), 0
            deadline = time.monotonic() + seconds
            while runs < least_runs or (runs < _MAX_RUNS and time.monotonic() < deadline):
                run()
                runs += 1
    except (RuntimeError, ValueError, MemoryError) as error:
        raise TenonError(f"the program cannot run: {error}") from None
