"""The JAX version check: probes a JAX newer than any tested, and reports once if it is incompatible.

This must load under any JAX, so it uses only public names.
"""

from __future__ import annotations

import functools
import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import NoReturn

import jax
import jaxlib.version

from jax_tenon.api.backend import BACKEND_GROUP
from jax_tenon.api.errors import TenonError

NEWEST_TESTED = "0.12.2"

# A change in JAX's API shows as one of these errors, raised in one of these modules.
_API_CHANGE_ERRORS = (AttributeError, ImportError, KeyError, TypeError)
_JAX_OR_ITS_CALLERS = r"(jax|jaxlib|jax_tenon\.(jax_bridge|compiler\.frontend))(\.|$)"
_SAMPLE = """
func.func @main(%x: tensor<4xf32>) -> tensor<f32> {
  %0 = stablehlo.constant dense<2.0> : tensor<4xf32>
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [0] x [0]
      : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>
  return %1 : tensor<f32>
}
"""


class JaxVersionError(TenonError):
    def __init__(self, cause: Exception) -> None:
        described = f"{type(cause).__name__}: {cause}".partition("\n")[0]
        self.cause = (
            f"jax-tenon {metadata.version('jax-tenon')} does not fit jax {jax.__version__} with jaxlib "
            f"{jaxlib.version.__version__}: it was tested up to jax {NEWEST_TESTED} ({described})"
        )
        self.fix = f"upgrade Tenon, or run `pip install jax=={NEWEST_TESTED} jaxlib=={NEWEST_TESTED}`"
        super().__init__(f"{self.cause}. Either {self.fix}. JAX_PLATFORMS=cpu runs JAX without Tenon.")


refusal: JaxVersionError | None = None
"""Why no more of Tenon's platforms will start in this process."""


@functools.cache
def is_untested() -> bool:
    return max(_release(jax.__version__), _release(jaxlib.version.__version__)) > _release(NEWEST_TESTED)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def probe_if_untested() -> None:
    """Checks the names that Tenon uses and parses a program, while JAX can still fall back to its CPU."""
    if not is_untested():
        return
    from jax_tenon.jax_bridge import used_names

    try:
        used_names.require_all()
        _read_a_program()
    except Exception as error:
        raise JaxVersionError(error) from error


def _read_a_program() -> None:
    from jaxlib.mlir.dialects import stablehlo

    from jax_tenon.compiler.frontend.module import read_program

    read_program(stablehlo.serialize_portable_artifact_str(_SAMPLE, stablehlo.get_current_version()))


@contextmanager
def explained() -> Iterator[None]:
    """Turns an error that an untested JAX has probably caused into a `JaxVersionError`."""
    try:
        yield
    except _API_CHANGE_ERRORS as error:
        *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
        if is_untested() and re.match(_JAX_OR_ITS_CALLERS, frame.f_globals.get("__name__", "")):
            raise JaxVersionError(error) from error
        raise


@contextmanager
def starting() -> Iterator[None]:
    """Wraps the steps up to making a client. After a version error there, JAX carries on without Tenon."""
    global refusal
    if refusal is not None:
        raise refusal
    try:
        with explained():
            yield
    except JaxVersionError as error:
        if refusal is None:
            refusal = error
            requested = jax.config.values.get("jax_platforms") or ""
            # Whoever names one of Tenon's platforms gets the message as JAX's error.
            if requested != "cpu" and "tenon_" not in requested:
                logging.getLogger("jax_tenon").warning("JAX carries on without Tenon. %s", error)
        raise


def refuse_platforms(error: JaxVersionError) -> None:
    """Registers factories that raise `error`, so that asking for a platform by name gives the cause."""

    def fail() -> NoReturn:
        raise error

    with suppress(*_API_CHANGE_ERRORS):
        from jax.extend.backend import register_backend_factory

        for entry in metadata.entry_points(group=BACKEND_GROUP):
            register_backend_factory(f"tenon_{entry.name}", fail)
