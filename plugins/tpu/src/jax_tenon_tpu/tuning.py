"""What the kernels share to be tuned: the choice of tiles, and an isolated run on synthetic inputs."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from jax_tenon import TenonError
from jax_tenon.tuning import Candidate, Contender, Subject, choose
from jax_tenon_tpu import TpuBackend
from jax_tenon_tpu.chips import Chip, chip_of, standin_chip
from jax_tenon_tpu.contender import CONTENDER

_Tiles = TypeVar("_Tiles")
_BACKEND = TpuBackend()


def choose_tiles(offered: Sequence[_Tiles]) -> _Tiles:
    """One of `offered`, whose first is the default. Each size narrows the options for the next."""
    left: list[Any] = list(offered)
    for name in (field.name for field in dataclasses.fields(left[0])):
        size = choose(name, getattr(left[0], name), [getattr(tiles, name) for tiles in left])
        left = [tiles for tiles in left if getattr(tiles, name) == size]
    tiles: _Tiles = left[0]
    return tiles


def synthetic_input(like: Any, seed: int, depth: int = 1) -> NDArray[Any]:
    """Multiples of a power of two, whose sums are exact in any order. A sum of `depth` is near 1."""
    step = np.float32(2.0 ** -(3 + round(math.log2(depth) / 2)))
    counts = np.random.default_rng(seed).integers(-8, 9, like.shape, np.int8)
    # Straight into the result's type, since weights may be large.
    values = np.empty(like.shape, like.dtype)
    np.multiply(counts, step, out=values, casting="unsafe")
    return values


@dataclasses.dataclass
class IsolatedKernel(Subject):
    """Its `repr` keys its tuning record, so renaming a subclass or a field orphans the stored records."""

    chip: Chip
    interpret: bool

    @abc.abstractmethod
    def choice(self) -> Hashable:
        """The tiles, by way of `choose`."""

    @abc.abstractmethod
    def compute(self, choice: Any, *operands: Any) -> jax.Array: ...

    @abc.abstractmethod
    def operands(self) -> Sequence[Any]: ...

    def tuned(self) -> Any:
        """The choice that a compile should take."""
        device = f"stand-in for {self.chip.device_kind}" if self.interpret else self.chip.device_kind
        with _BACKEND.tunable(self, device):
            return self.choice()

    def build(self, candidate: Candidate) -> Contender:
        if (choice := self.choice()) not in self._compiled:

            def contender(*operands: Any) -> jax.Array:
                return self.compute(choice, *operands)

            contender.__name__ = CONTENDER
            self._compiled[choice] = jax.jit(contender).lower(*self._operands).compile()
        return _Compiled(functools.partial(self._compiled[choice], *self._operands), choice)

    def expected(self) -> Sequence[NDArray[Any]]:
        (result,) = super().expected()
        if not (result.any() and np.isfinite(result).all()):
            raise TenonError("synthetic inputs give only zeros, or no numbers, so nothing could be checked")
        return [result]

    @functools.cached_property
    def _compiled(self) -> dict[Hashable, Any]:
        return {}

    @functools.cached_property
    def _operands(self) -> Any:
        device, posed = jax.local_devices(backend=_BACKEND.platform)[0], standin_chip()
        # The script may have compiled for a chip that is not here.
        if (posed or chip_of(device.device_kind), posed is not None) != (self.chip, self.interpret):
            raise TenonError(f"it was compiled for {self.chip.device_kind}, which is not this device")
        return jax.device_put(self.operands(), device)


class _Compiled(Contender):
    def __init__(self, run: Callable[[], jax.Array], choice: Hashable) -> None:
        self._run, self.code = run, ("choice", choice)

    def results(self) -> Sequence[NDArray[Any]]:
        return [np.asarray(self._run())]

    def time(self, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs - 1):
            self._run()
        self._run().block_until_ready()
        return time.perf_counter() - start
