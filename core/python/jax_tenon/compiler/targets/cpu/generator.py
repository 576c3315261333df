"""The code generator for CPUs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from math import prod

from jax_tenon.compiler.graph.array import monoid_of
from jax_tenon.compiler.graph.builder import Rules
from jax_tenon.compiler.graph.deferred import deferred
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rewrite import chain
from jax_tenon.compiler.llvm.library import Library
from jax_tenon.compiler.loops.block import Block, Branch, Item, Loop
from jax_tenon.compiler.loops.expr import Buffer
from jax_tenon.compiler.targets.cpu.cold_reads import mark_cold_reads
from jax_tenon.compiler.targets.cpu.concurrent_loops import has_concurrent_body
from jax_tenon.compiler.targets.cpu.hotness import mark_hotness
from jax_tenon.compiler.targets.cpu.kernel import Kernel
from jax_tenon.compiler.targets.cpu.launches import Launcher, runs_natively
from jax_tenon.compiler.targets.cpu.matmul.banded import skip_unneeded_tiles
from jax_tenon.compiler.targets.cpu.matmul.few_features import FEW_FEATURES
from jax_tenon.compiler.targets.cpu.matmul.narrow_operands import narrow_operand_rules
from jax_tenon.compiler.targets.cpu.parallel_loops import parallelise_loops
from jax_tenon.compiler.targets.cpu.routine_calls import RoutineCall, find_routine_calls, share_routine_calls
from jax_tenon.compiler.targets.cpu.scatter.rules import SPARSE_PRODUCTS
from jax_tenon.compiler.targets.cpu.scatter.segmenting import find_segmented_reductions
from jax_tenon.compiler.targets.cpu.stacking import merge_slice_updates
from jax_tenon.compiler.targets.cpu.strided.kernels import StridedKernel
from jax_tenon.compiler.targets.cpu.strided.selection import use_strided_kernels
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.tile_fusion import make_kernels
from jax_tenon.compiler.targets.generator import CodeGenerator, launch_of
from jax_tenon.compiler.transforms.accuracy import IN_FLOAT64
from jax_tenon.executable.program import Launch
from jax_tenon.support.dump import dump

_MIN_KEYS = 384


@cache
def _rules(target: CpuTarget) -> Rules:
    lapack, fft = "targets.cpu.lapack:lapack_rules", "targets.cpu.fourier.rules:fft_rules"
    tables = [
        deferred(lapack, Op.CUSTOM_CALL, given=(target,)),
        deferred(lapack, Op.LE, given=(target,), after=Op.CUSTOM_CALL),
    ]
    if target.has_fft:
        tables.append(deferred(fft, Op.FFT, Op.DFT, given=(target,)))
        tables.append(deferred(fft, Op.CONCATENATE, given=(target,), after=Op.DFT))
    tables.append(deferred("targets.cpu.fourier.butterflies:BUTTERFLIES", Op.FFT))
    tables += IN_FLOAT64, SPARSE_PRODUCTS, FEW_FEATURES, narrow_operand_rules(target.machine)
    if target.machine.has_fma:  # or exact products cost more than jaxlib's routines
        tables.append(deferred("targets.cpu.special_functions:SPECIAL_FUNCTIONS", Op.CUSTOM_CALL))
    return chain(*tables)


def _long_maxima(graph: Graph) -> list[Value]:
    """The reductions that may be those of attention with enough keys to cut."""
    if len(graph.own(Op.DOT)) < 2:
        return []
    long = (x for x in graph.own(Op.REDUCE) if prod(x.operands[0].shape[d] for d in x.axes) >= _MIN_KEYS)
    return [x for x in long if x.operands[0].size and monoid_of(x.regions[0]) is Op.MAX]


class CpuCodeGenerator(CodeGenerator):
    def __init__(self, target: CpuTarget) -> None:
        self.rules = _rules(target)
        self.lanes = target.machine.vector_bytes // 4
        self.target, self._library = target, Library(target.machine, target.threads)
        self.launcher = Launcher(target, self._library)

    def tile_attention(self, graph: Graph) -> Graph:
        if Op.EXP not in graph.ops or not any(map(_long_maxima, (graph, *graph.nested))):
            return graph
        from jax_tenon.compiler.targets.cpu.attention import choose_tiling
        from jax_tenon.compiler.transforms.attention.rewriting import tile_attention

        return tile_attention(graph, _long_maxima, partial(choose_tiling, self.target))

    def expand_calls(self, graph: Graph, rules: Rules) -> Graph:
        if Op.CUSTOM_CALL not in graph.ops:
            return graph
        from jax_tenon.compiler.targets.cpu.lapack import expand_lapack_calls

        return expand_lapack_calls(graph, rules, self.target)

    def specialise(self, graph: Graph) -> Graph:
        return find_segmented_reductions(skip_unneeded_tiles(graph))

    def make_kernels(self, block: Block) -> None:
        merge_slice_updates(block)
        find_routine_calls(block)
        mark_hotness(block, self.target)
        mark_cold_reads(block)
        parallelise_loops(block, self.target)
        share_routine_calls(block, self.target)
        if self.target.has_prebuilt:
            use_strided_kernels(block, self.target)
        make_kernels(block, self.target)

    def launch(self, item: Item, slot_of: Callable[[Buffer], int]) -> Launch | None:
        if isinstance(item, Loop | Branch) and not runs_natively(item, self.target):
            return None
        if has_concurrent_body(item, self.target):
            return None
        assert isinstance(item, Kernel | StridedKernel | RoutineCall | Loop | Branch)
        symbol, buffers, tasks, workers = self.launcher.entry(item)
        return launch_of(item, symbol, list(map(slot_of, buffers)), tasks, workers)

    def objects(self) -> tuple[bytes, ...]:
        dump("schedules.txt", self.launcher.describe_schedules)
        return self._library.objects()
