"""Compiles and runs JAX programs on the platform of this process."""

import functools
import importlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tasks import matrices

Prepared = tuple[Callable[[], object], dict[str, Any]]


@functools.cache
def warm_up() -> None:
    """Keeps start-up out of compile times, and makes sure which backend this is."""
    version = jax.devices()[0].client.platform_version
    if ("tenon" in version) != ("tenon" in os.environ["JAX_PLATFORMS"]):
        raise RuntimeError(f"JAX_PLATFORMS={os.environ['JAX_PLATFORMS']} gave the backend {version}")
    jax.block_until_ready(jax.jit(lambda x: x + 1)(1.0))


def describe_device() -> str:
    warm_up()
    return f"{jax.devices()[0].device_kind}, jax {jax.__version__}"


def compile_and_run(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Prepared:
    warm_up()
    arguments = jax.block_until_ready(jax.device_put(arguments))
    lowered = jax.jit(function).lower(*arguments)
    start = time.perf_counter()
    compiled = lowered.compile()
    seconds = time.perf_counter() - start
    outputs = [np.asarray(leaf) for leaf in jax.tree.leaves(compiled(*arguments))]
    memory: Any = compiled.memory_analysis()
    scratch = memory.temp_size_in_bytes if memory else None  # not every vendor's plugin says
    reply = {"outputs": outputs, "compile": seconds, "scratch": scratch}
    return lambda: jax.block_until_ready(compiled(*arguments)), reply


@functools.cache
def _load(workloads: str) -> Any:
    """Its folder is benchmarks/, or run.py has put it on PYTHONPATH."""
    return importlib.import_module(Path(workloads).stem)


def make(workloads: str, name: str, size: float) -> Any:
    _load(workloads).reseed()
    return _load(workloads).WORKLOADS[name](size)


def names(workloads: str) -> list[str]:
    return list(_load(workloads).WORKLOADS)


def program(workloads: str, name: str, size: float) -> Prepared:
    return compile_and_run(*make(workloads, name, size))


def arguments(workloads: str, name: str, size: float) -> Any:
    """A program's arguments for a process without JAX: bfloat16 travels as uint16."""
    _, arrays = make(workloads, name, size)
    return jax.tree.map(lambda a: a.view(np.uint16) if a.dtype == jnp.bfloat16 else a, arrays)


def product(size: int, form: str) -> Prepared:
    return compile_and_run(functools.partial(matrices.multiply, form), matrices.operands(size))


def trivial_call() -> Prepared:
    warm_up()
    function, x = jax.jit(lambda x: x + 1), jax.device_put(np.arange(4, dtype=np.float32))
    return lambda: function(x).block_until_ready(), {"outputs": [np.asarray(function(x))]}
