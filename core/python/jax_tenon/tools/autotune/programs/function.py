"""Tunes from Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from jax_tenon import _core
from jax_tenon.api.errors import TenonError
from jax_tenon.jax_bridge.forwarded_clients import forwarding_by_default
from jax_tenon.runtime.forwarded_kernels import watch_forwarded
from jax_tenon.runtime.forwarding import inner_library
from jax_tenon.runtime.winners import read_again
from jax_tenon.tools.autotune.programs.campaign import check_ready, tune_watched
from jax_tenon.tools.autotune.programs.forwarded_campaign import tune_forwarded
from jax_tenon.tools.autotune.programs.watching import watch
from jax_tenon.tools.autotune.report import Report


def tune(function: Callable[..., Any], *arguments: Any, budget: float = 60, progress: bool = True) -> Report:
    """Calls the function once, and spends `budget` seconds on the hottest kernels that it ran.

    Winners are used from then on: here too, where JAX's caches are cleared if there are any.
    """
    check_ready(budget)
    if not callable(function):
        raise TenonError(f"tune needs a function to call, not {type(function).__name__}.")
    _use_stored_winners()  # which the child processes will see
    _prepare_forwarding()
    with watch() as watched, watch_forwarded() as forwarded:
        jax.block_until_ready(function(*arguments))
    try:
        if forwarded.programs:
            return tune_forwarded(forwarded, budget, progress)
        return tune_watched(watched, budget, progress)
    finally:
        _use_stored_winners()


def _prepare_forwarding() -> None:
    if (backend := forwarding_by_default()) is None:
        return
    if inner_library(backend).backend is None:
        raise TenonError(
            f"This process holds the devices of {backend.platform}, so no child process can try candidates "
            "on them. Call the function in a script, and run `tenon tune SCRIPT`."
        )
    jax.clear_caches()  # the tuner hears of a kernel only as it is made


def _use_stored_winners() -> None:
    if read_again():
        _core.outdate_compilers()
        jax.clear_caches()
