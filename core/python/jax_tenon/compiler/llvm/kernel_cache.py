"""Machine code that earlier compiles made, by symbol and by the fingerprint of its kernel."""

from __future__ import annotations

import marshal
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from jax_tenon.support.structs import NamedTuple

K = TypeVar("K")
V = TypeVar("V")

_CAPACITY = 4096  # symbols, and kernels


class Object:
    """A relocatable object, and those whose functions it calls."""

    def __init__(self, code: bytes = b"") -> None:
        self.code = code
        self.needs: dict[Object, None] = {}


class Emitted(NamedTuple):
    symbol: str
    scratch_bytes: int
    cycles: float
    packed_bytes: int = 0  # of its pack cache
    packed_reads: tuple[int, ...] = ()


def with_needs(objects: Iterable[Object]) -> list[Object]:
    found = list(seen := dict.fromkeys(objects))
    for home in found:  # which grows
        found += [other for other in home.needs if other not in seen]
        seen |= home.needs
    return found


class Pack(NamedTuple):
    """One program's functions."""

    homes: Mapping[str, Object]  # by symbol
    kernels: Mapping[bytes, Emitted]  # by fingerprint

    def encode(self) -> bytes:
        """Only the same compiler reads it back. Version 2 of `marshal` gives equal values equal bytes."""
        numbers = {home: number for number, home in enumerate(with_needs(self.homes.values()))}
        objects = [(home.code, [numbers[other] for other in home.needs]) for home in numbers]
        homes = {symbol: numbers[home] for symbol, home in self.homes.items()}
        return marshal.dumps((objects, homes, {key: tuple(x) for key, x in self.kernels.items()}), 2)


def decode_pack(data: bytes) -> Pack:
    saved, homes, kernels = marshal.loads(data)
    objects = [Object(code) for code, _ in saved]
    for home, (_, needs) in zip(objects, saved, strict=True):
        home.needs = dict.fromkeys(objects[number] for number in needs)
    return Pack(
        {symbol: objects[number] for symbol, number in homes.items()},
        {key: Emitted(*x) for key, x in kernels.items()},
    )


class KernelCache:
    """Holds what was used last, for one target and one version of the compiler."""

    def __init__(self) -> None:
        self.homes: OrderedDict[str, Object] = OrderedDict()
        self.kernels: OrderedDict[bytes, Emitted] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, pack: Pack) -> None:
        with self._lock:
            _refresh(self.homes, pack.homes)
            _refresh(self.kernels, pack.kernels)


def _refresh(kept: OrderedDict[K, V], used: Mapping[K, V]) -> None:
    for key, value in used.items():
        kept[key] = value
        kept.move_to_end(key)
    while len(kept) > _CAPACITY:
        kept.popitem(last=False)


class Reuse(NamedTuple):
    """The cache that a compile draws on, and what the compile has used."""

    cache: KernelCache
    packs: list[Pack]


_reuse: ContextVar[Reuse | None] = ContextVar("reuse", default=None)
current_reuse = _reuse.get


@contextmanager
def reusing(cache: KernelCache) -> Iterator[list[Pack]]:
    """Meanwhile a kernel that the cache knows is neither planned nor emitted."""
    token = _reuse.set(reuse := Reuse(cache, []))
    try:
        yield reuse.packs
    finally:
        _reuse.reset(token)
