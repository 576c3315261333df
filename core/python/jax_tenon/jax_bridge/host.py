"""What the C++ core calls in Python."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its types)
import numpy as np
from jax._src.mesh import empty_abstract_mesh, empty_concrete_mesh, get_abstract_mesh, use_abstract_mesh
from jax._src.sharding_impls import _internal_use_concrete_mesh

from jax_tenon.api.backend import Backend, BaseBackend
from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import choosing
from jax_tenon.jax_bridge import compiling, version_check
from jax_tenon.jax_bridge.callbacks import find_callback
from jax_tenon.jax_bridge.callers import capture_caller, run_as_caller
from jax_tenon.jax_bridge.exiting import unless_exiting
from jax_tenon.jax_bridge.ffi import find_handler
from jax_tenon.runtime import compiler_version as versions
from jax_tenon.runtime.forwarding import ForwardingBackend
from jax_tenon.runtime.pjrt_status import describe_error, format_traceback
from jax_tenon.runtime.registry import BACKENDS
from jax_tenon.runtime.winners import tuned_version

__all__ = [
    "COMPILING",
    "FORWARDING",
    "capture_caller",
    "compiler_version",
    "describe_error",
    "find_callback",
    "find_handler",
    "find_or_compile",
    "report_refusal",
    "rewrite_program",
    "run_as_caller",
    "run_callback",
]

# The registered backends of each kind, by name.
COMPILING: dict[str, Backend] = {}
FORWARDING: dict[str, ForwardingBackend] = {}

# An element type's name, a shape, and the memory, which is valid only during the call.
_Buffer: TypeAlias = tuple[str, list[int], memoryview]


class _CallbackError(TenonError):
    pass


def _version_of(backend: BaseBackend) -> str:
    return tuned_version(backend, _untuned_version(backend))


@functools.cache
def _untuned_version(backend: BaseBackend) -> str:
    """Taken once, before the compiler is imported, so that later edits to its files do not count."""
    return versions.compiler_version(backend)


def compiler_version(backend: str) -> bytes:
    if backend not in BACKENDS:
        raise TenonError(f"The backend tenon_{backend} is not installed.")
    return _version_of(BACKENDS[backend]).encode()


@version_check.explained()
def find_or_compile(backend: str, code: bytes, target: str, cache_key: str) -> tuple[bytes, bool]:
    from jax_tenon.runtime import disk_cache

    version = _version_of(COMPILING[backend])
    # The caller may be in the middle of a kernel's choices, which are not this program's.
    with compiling.cancellable(), choosing(None):
        return disk_cache.find_or_compile(COMPILING[backend], version, code, target, cache_key)


def rewrite_program(backend: str, code: bytes, device_kind: str) -> bytes | None:
    from jax_tenon.jax_bridge.forwarding import rewritten_or_none

    forwarding = FORWARDING[backend]
    return rewritten_or_none(forwarding, _version_of(forwarding), code, device_kind)


def report_refusal(backend: str, cause: str) -> None:
    message = "The library under tenon_%s refused a rewritten program, and compiled the original: %.1000s"
    logging.getLogger("jax_tenon").warning(message, backend, cause)


@unless_exiting()
def run_callback(
    callback: Callable[..., Sequence[Any]], operands: Sequence[_Buffer], results: Sequence[_Buffer]
) -> None:
    try:
        # Copies, because a callback may keep its arguments and the arena will be reused.
        arguments = [
            None if element == "token" else np.ndarray(shape, element, bytes(memory))
            for element, shape, memory in operands
        ]
        # A mesh with axes does not suit the arrays of one device, and JAX hides it only from 0.12 on.
        mesh = get_abstract_mesh() if get_abstract_mesh().empty else empty_abstract_mesh
        with use_abstract_mesh(mesh), _internal_use_concrete_mesh(empty_concrete_mesh):
            values = callback(*arguments)
        for (element, shape, memory), value in zip(results, values, strict=True):
            if element != "token":
                np.ndarray(shape, element, memory)[...] = value
    except Exception as error:
        raise _CallbackError(f"CpuCallback error calling callback: {format_traceback(error)}") from None
