"""Runs the callbacks of `jax.debug.inspect_array_sharding`, once propagation has chosen the shardings."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from jax_tenon.compiler.frontend.partitioning.editing import kind, operations
from jax_tenon.compiler.frontend.partitioning.placement import Placement
from jax_tenon.compiler.frontend.partitioning.reported import serialised

TARGET = "tenon.watch_sharding"
_watchers: WeakValueDictionary[str, Callable[[bytes], None]] = WeakValueDictionary()


def register(watcher: Callable[[bytes], None]) -> str:
    """Holds a callback weakly, and returns the call's `backend_config`: unique, so that caches miss."""
    key = uuid.uuid4().hex
    _watchers[key] = watcher
    return key


def notify(module: Any) -> None:
    placement = Placement(module)
    for op in operations(module.operation):
        if kind(op) == "@" + TARGET:
            if (watcher := _watchers.get(op.attributes["backend_config"].value)) is not None:
                watcher(serialised(placement.of(op.operands[0])))
            op.erase()
