"""The kernels that a forwarding backend puts into programs: their winners, and who hears of them."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jax_tenon.api.forwarding import ForwardingBackend
from jax_tenon.choices.options import Choices, Chooser, choosing
from jax_tenon.choices.records import digest
from jax_tenon.choices.winners import winners_for

if TYPE_CHECKING:
    from jax_tenon.tools.autotune.subject import Subject


@dataclass(frozen=True)
class Kernel:
    platform: str
    device: str
    name: str
    label: str
    subject: bytes = field(compare=False)  # pickled, since loading it might open the device


@dataclass(eq=False)
class Forwarded:
    programs: int = 0
    processes: int = 1
    places: Counter[Kernel] = field(default_factory=Counter)  # how often each was put into a program


LISTENERS: list[Forwarded] = []


@contextmanager
def watch_forwarded() -> Iterator[Forwarded]:
    LISTENERS.append(forwarded := Forwarded())
    try:
        yield forwarded
    finally:
        LISTENERS.remove(forwarded)


def tunable(backend: ForwardingBackend, subject: Subject, device: str) -> AbstractContextManager[None]:
    from jax_tenon.jax_bridge.host import BACKENDS

    name = digest(repr(subject))
    for listener in LISTENERS:
        listener.places[Kernel(backend.platform, device, name, str(subject), pickle.dumps(subject))] += 1
    # The registered backend's winners are those that the caches' keys were made from.
    winner = winners_for(BACKENDS.get(backend.name, backend), device).get(name, {})
    return choosing(Chooser(name, Choices(winner)))
