"""Which platform JAX made its default, and why, as its own registry has it."""

from __future__ import annotations

import os
from typing import Any, TypedDict

import jax
from jax._src import xla_bridge

from jax_tenon.runtime.registry import BACKENDS


class Ranking(TypedDict):
    started: dict[str, int]  # each platform's priority, highest first
    own: list[str]  # Tenon's platforms that can be a default, started or not, highest first
    listed: str  # `jax_platforms`, which replaces the priorities
    list_origin: str
    named: str  # `jax_platform_name`, which overrides both


def ranking() -> Ranking:
    """Reads JAX's registry. Call it after JAX has started its backends, or failed to."""
    priorities = {name: entry.priority for name, entry in xla_bridge._backend_factories.items()}
    order = sorted(priorities, key=lambda name: -priorities[name])
    own = {backend.platform for backend in BACKENDS.values() if not backend.simulated}
    listed = jax.config.values["jax_platforms"] or ""
    return Ranking(
        started={name: priorities[name] for name in order if name in xla_bridge._backends},
        own=[name for name in order if name in own],
        listed=listed,
        # On a TPU, JAX itself makes the list if the user gave none.
        list_origin="JAX_PLATFORMS"
        if listed == os.environ.get("JAX_PLATFORMS")
        else "JAX's own jax_platforms",
        named=jax.config.values["jax_platform_name"],
    )


def name_of(client: Any) -> str:
    """As `JAX_PLATFORMS` takes it. A vendor's client reports just `gpu`, and one of Tenon's may have two."""
    names = [name for name, other in xla_bridge.backends().items() if other is client]
    return next((name for name in names if name.startswith("tenon_")), names[0])
