"""Gives the callbacks of a queued call the settings that its caller had, such as `jax.enable_x64`."""

from __future__ import annotations

import contextvars
import itertools
import threading
from collections.abc import Callable
from typing import Any

from jax._src import config
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh

from jax_tenon.jax_bridge import exiting, queued_calls
from jax_tenon.support.structs import dataclass


@dataclass(frozen=True)
class _Caller:
    variables: contextvars.Context
    settings: list[tuple[Any, object]]  # those of JAX's that the thread has overridden
    mesh: AbstractMesh


_numbers = itertools.count(1)
_callers: dict[int, _Caller] = {}


def capture_caller() -> int:
    """A number to give `run_as_caller` once, or 0 if the call must not be queued."""
    # `effects_barrier` sees only its own thread's calls, so whoever joins a thread could not wait for these.
    if exiting.has_begun() or threading.current_thread() is not threading.main_thread():
        return 0
    queued_calls.guard_host_copies()
    holders = tuple(config.config._value_holders.values())
    overrides = ((state, state.get_local()) for state in holders if isinstance(state, config.State))
    settings = [(state, value) for state, value in overrides if value is not config.config_ext.unset]
    number = next(_numbers)
    _callers[number] = _Caller(contextvars.copy_context(), settings, get_abstract_mesh())
    exiting.QUEUED_CALLS.add(number)
    return number


def _swap(state: Any, value: object) -> object:
    replaced = state.swap_local(value)
    # This is how jaxlib hears of some settings, such as `transfer_guard`.
    if hook := getattr(state, "_update_thread_local_hook", None):
        hook(None if value is config.config_ext.unset else value)
    return replaced


def run_as_caller(number: int, run: Callable[[], None]) -> None:
    caller = _callers.pop(number)
    replaced = [(state, _swap(state, value)) for state, value in caller.settings]
    try:
        with use_abstract_mesh(caller.mesh):
            caller.variables.run(run)
    finally:
        for state, value in replaced:
            _swap(state, value)
        exiting.QUEUED_CALLS.discard(number)
