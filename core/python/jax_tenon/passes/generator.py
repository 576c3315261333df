"""The part of the compiler that differs between kinds of chip."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Sequence

from jax_tenon.graph.builder import Rules
from jax_tenon.graph.rewrite import chain
from jax_tenon.kernel_library import KernelLibrary
from jax_tenon.llvm.library import Library
from jax_tenon.loops.block import Block, Branch, Item, Loop
from jax_tenon.loops.cpu.grouping import make_kernels
from jax_tenon.loops.cpu.kernel import Kernel
from jax_tenon.loops.cpu.launches import Launcher, runs_natively
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.loops.expr import Array, Buffer
from jax_tenon.passes.butterflies import BUTTERFLIES
from jax_tenon.passes.decompose.linalg import SMALL_LAPACK
from jax_tenon.program import Launch


class CodeGenerator(abc.ABC):
    """Makes the kernels of one program."""

    lanes: int  # float32 elements in a vector
    rules: Rules  # tried before the portable decompositions
    libraries: Sequence[KernelLibrary] = ()  # asked in turn for each product and convolution

    @abc.abstractmethod
    def make_kernels(self, block: Block) -> None:
        """Replaces the block's stages by the items that will be launched."""

    @abc.abstractmethod
    def launch(self, item: Item, slot_of: Callable[[Buffer], int]) -> Launch | None:
        """None leaves a loop or a branch to the core, which then launches what is inside it."""

    @abc.abstractmethod
    def objects(self) -> tuple[bytes, ...]:
        """The code of all that has been launched."""


class CpuCodeGenerator(CodeGenerator):
    rules = chain(SMALL_LAPACK, BUTTERFLIES)

    def __init__(self, target: CpuTarget) -> None:
        self.lanes = target.machine.vector_bytes // 4
        self._target, self._library = target, Library(target.machine)
        self._launcher = Launcher(target, self._library)

    def make_kernels(self, block: Block) -> None:
        make_kernels(block, self._target)

    def launch(self, item: Item, slot_of: Callable[[Buffer], int]) -> Launch | None:
        if isinstance(item, Loop | Branch) and not runs_natively(item, self._target):
            return None
        assert isinstance(item, Kernel | Loop | Branch)
        symbol, buffers, tasks, workers = self._launcher.entry(item)
        return Launch(
            symbol,
            tuple(map(slot_of, buffers)),
            grid=(tasks, 1, 1),
            block=(workers, 1, 1),
            label=item.origin.name,
            flops=min(_flops(item), (1 << 63) - 1),
            bytes_accessed=_bytes_accessed(item),
        )

    def objects(self) -> tuple[bytes, ...]:
        return self._library.objects()


def _flops(item: Item) -> int:
    """A loop of unknown length counts as one trip, and a branch as its longest side."""
    if isinstance(item, Kernel):
        return item.flops
    inner = [sum(map(_flops, block.items)) for block in item.blocks]
    return (item.trips or 1) * sum(inner) if isinstance(item, Loop) else max(inner, default=0)


def _bytes_accessed(item: Item) -> int:
    """Each array counts once, and one that is indexed by data only as far as it can be touched."""
    touched: Counter[Array] = Counter()
    for stage, _ in item.members if isinstance(item, Kernel) else ():
        for x in stage.accesses:
            touched[x.detail.array] += (
                x.detail.array.bytes if stage.sort else stage.trips(x.axes) * x.dtype.size
            )
    return sum(min(array.bytes, touched.get(array, array.bytes)) for array in (*item.reads, *item.writes))
