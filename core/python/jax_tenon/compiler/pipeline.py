"""Every pass, in order. After each, TENON_DUMP_DIR gets the IR and TENON_VERIFY=on checks it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, TypeVar

from jax_tenon.compiler.bufferize.assignment import assign_buffers
from jax_tenon.compiler.bufferize.reuse import reuse_buffers
from jax_tenon.compiler.bufferize.signature import Signature, signature_of
from jax_tenon.compiler.bufferize.steps import StepWriter
from jax_tenon.compiler.fusion.fuse import fuse
from jax_tenon.compiler.fusion.layout import choose_layouts
from jax_tenon.compiler.fusion.lower import lower
from jax_tenon.compiler.fusion.order import read_before_update
from jax_tenon.compiler.graph.builder import Rules
from jax_tenon.compiler.graph.ir import Graph
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rewrite import chain, rewrite
from jax_tenon.compiler.graph.types import BOOL
from jax_tenon.compiler.loops.block import Block, Item
from jax_tenon.compiler.loops.dead_stores import eliminate_dead_stores
from jax_tenon.compiler.loops.expr import Buffer
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.compiler.transforms.accuracy import ACCURACY
from jax_tenon.compiler.transforms.constant_expressions import split_constant_expressions
from jax_tenon.compiler.transforms.control_flow.boundaries import rewrite_across_regions
from jax_tenon.compiler.transforms.control_flow.lazy_carries import defer_initial_values
from jax_tenon.compiler.transforms.control_flow.residuals import rematerialise_residuals
from jax_tenon.compiler.transforms.decompose import DECOMPOSITIONS
from jax_tenon.compiler.transforms.fma_contraction import contract_fmas
from jax_tenon.compiler.transforms.select_merging import merge_select_arms
from jax_tenon.compiler.transforms.simplify import SIMPLIFICATIONS
from jax_tenon.compiler.transforms.slicing import sink_slices
from jax_tenon.compiler.transforms.unpacking import fuse_unpacking
from jax_tenon.compiler.transforms.updates import fuse_dense_updates, update_in_place
from jax_tenon.executable.program import Program, Step
from jax_tenon.support.dump import dump
from jax_tenon.support.lazy import lazy
from jax_tenon.support.stopwatch import lap
from jax_tenon.support.structs import NamedTuple

if TYPE_CHECKING:
    from jax_tenon.compiler.frontend.module import Source
    from jax_tenon.compiler.transforms.library_calls import Offer

IR = TypeVar("IR")

# Only dumps and checks need these.
format_steps = lazy("compiler.bufferize.printer:format_steps")
verify_buffers = lazy("compiler.bufferize.verifier:verify_buffers")
verify_steps = lazy("compiler.bufferize.verifier:verify_steps")
format_fusion = lazy("compiler.fusion.printer:format_fusion")
verify_fusion = lazy("compiler.fusion.verifier:verify_fusion")
format_graph = lazy("compiler.graph.printer:format_graph")
verify = lazy("compiler.graph.verifier:verify")
format_block = lazy("compiler.loops.printer:format_block")
verify_block = lazy("compiler.loops.verifier:verify_block")


class Lowered(NamedTuple):
    program: Program
    signature: Signature
    launched: dict[int, Item]  # the item behind each launch, by the step's identity


def run_passes(source: Source, generator: CodeGenerator, offers: list[Offer]) -> Lowered:
    """Adds to `offers` each pattern that is offered to a kernel library."""
    # StableHLO to the graph IR. `read_program` has parsed the module and partitioned it over devices.
    graph = _after_graph("read_stablehlo", source.graph)

    # Graph to graph. Libraries go first, while their patterns are whole. Rewrites also simplify and do CSE.
    rules = _decomposition_rules(generator.rules)
    if generator.libraries:
        from jax_tenon.compiler.transforms.library_calls import claim_library_kernels

        graph = _after_graph("library_calls", claim_library_kernels(graph, generator.libraries, offers))
    graph = _after_graph("keep_channels_last", keep_channels_last(graph))
    graph = _after_graph("sink_slices", sink_slices(graph))
    graph = _after_graph("update_in_place", update_in_place(graph))
    graph = _after_graph("tile_attention", generator.tile_attention(graph))
    graph = _after_graph("decompose", rewrite_across_regions(graph, rules))
    graph = _after_graph("expand_calls", generator.expand_calls(graph, rules))
    graph = _after_graph("split_complex_numbers", split_complex_numbers(graph, rules))
    graph = _after_graph("widen_narrow_types", widen_narrow_types(graph, rules))
    graph = _after_graph("specialise", generator.specialise(graph))
    graph = _after_graph("fuse_dense_updates", fuse_dense_updates(graph))
    graph = _after_graph("rematerialise_residuals", rematerialise_residuals(graph))
    graph = _after_graph("restructure_control_flow", restructure_control_flow(graph))
    graph = _after_graph("defer_initial_values", defer_initial_values(graph))
    graph = _after_graph("merge_select_arms", merge_select_arms(graph))
    graph = _after_graph("fuse_unpacking", fuse_unpacking(graph))  # which the simplifier would undo
    graph = _after_graph("contract_fmas", contract_fmas(graph))

    # Dear constant expressions become a program of their own, whose steps run once and come first.
    signature = signature_of(source.graph, source.donations)
    writer = StepWriter(generator)
    parameters, outputs = writer.interface(source, signature)
    setup: tuple[Step, ...] = ()
    kept: list[Buffer] = []
    if split := split_constant_expressions(graph):
        kept = [Buffer(x.size * x.dtype.size, f"constant {x.type}") for x in split.setup.results]
        setup = writer.steps(
            _to_kernels(_after_graph("setup", split.setup), Signature([], kept, []), generator)
        )
        graph = _after_graph("split_constant_expressions", split.main)
    for buffer in {*signature.arguments, *kept} - {*signature.donated}:
        buffer.is_steady = True
    block = _to_kernels(graph, signature._replace(arguments=signature.arguments + kept), generator)

    # Steps, with double buffering of loop carries. The target emits each kernel's LLVM IR as it is launched.
    steps = setup + writer.steps(block)
    slots = writer.slots()
    _after("write_steps", steps, partial(format_steps, slots=slots), partial(verify_steps, slots=slots))

    # Machine code, from LLVM or the backend's own compiler. The target dumps its input, as `kernels.ll`.
    objects = writer.objects()
    lap("machine_code")
    for code in objects:
        dump("object.bin", partial(bytes, code))

    program = Program(source.name, objects, slots, parameters, outputs, steps, source.spread, len(setup))
    return Lowered(program, signature, writer.launched)


def _to_kernels(graph: Graph, signature: Signature, generator: CodeGenerator) -> Block:
    graph = _after_graph("read_before_update", read_before_update(graph))

    # Fusion, and lowering to the loop IR. From here on the passes change the block in place.
    fusion = _after("fuse", fuse(graph, generator.lanes), format_fusion, verify_fusion)
    block = _after_loops("lower", lower(fusion))
    eliminate_dead_stores(block)
    _after_loops("eliminate_dead_stores", block)
    choose_layouts(block, generator.lanes)
    _after_loops("choose_layouts", block)

    # Kernel planning, which is the target's: tile fusion, split reductions and split-K, and schedules.
    generator.make_kernels(block)
    _after_loops("make_kernels", block)

    # Bufferisation: in-place updates and copy elision, and then buffer reuse.
    check_buffers = partial(verify_buffers, destinations=signature.results)
    assign_buffers(block, signature)
    _after_loops("assign_buffers", block, check_buffers)
    reuse_buffers(block, signature)
    _after_loops("reuse_buffers", block, check_buffers)
    return block


# These passes skip a graph that they would not change, since a rewrite rebuilds every value.


def keep_channels_last(graph: Graph) -> Graph:
    if len(graph.find(Op.CONVOLUTION)) < 2:
        return graph
    from jax_tenon.compiler.transforms import channels_last

    return channels_last.keep_channels_last(graph)


def split_complex_numbers(graph: Graph, rules: Rules) -> Graph:
    if not graph.has_complex:
        return graph
    from jax_tenon.compiler.transforms.complex_numbers import split_complex

    return split_complex(graph, rules)


def widen_narrow_types(graph: Graph, rules: Rules) -> Graph:
    found = any(dtype.is_narrow for dtype in graph.dtypes) or any(
        x.dtype is not dot.dtype or x.dtype is BOOL
        for dot in graph.find(Op.DOT, Op.GROUPED_DOT)
        for x in dot.operands[:2]
    )
    if not found:
        return graph
    from jax_tenon.compiler.transforms.narrow import WIDENING

    return rewrite(graph, chain(rules, WIDENING))


def restructure_control_flow(graph: Graph) -> Graph:
    found = graph.own(Op.WHILE, Op.CASE)
    return rewrite_across_regions(graph, _control_flow_rules()) if found else graph


@cache
def _control_flow_rules() -> Rules:
    from jax_tenon.compiler.transforms.control_flow import fission, rules

    return chain(SIMPLIFICATIONS, fission.FISSION, rules.RULES)


@lru_cache(maxsize=8)
def _decomposition_rules(of_target: Rules) -> Rules:
    """Kept from program to program, for the sake of its index."""
    return chain(SIMPLIFICATIONS, of_target, ACCURACY, DECOMPOSITIONS)


def _after(name: str, ir: IR, to_text: Callable[[IR], str], check: Callable[[IR], None]) -> IR:
    """The dump comes first, so that it shows the IR that a failed check is about."""
    lap(name)
    dump(f"{name}.txt", lambda: to_text(ir) + "\n")
    if os.environ.get("TENON_VERIFY") == "on":
        try:
            check(ir)
        except AssertionError as error:
            raise type(error)(f"after {name}: {error}") from error
    return ir


def _after_graph(name: str, graph: Graph) -> Graph:
    return _after(name, graph, format_graph, verify)


def _after_loops(name: str, block: Block, check: Callable[[Block], None] = verify_block) -> Block:
    return _after(name, block, format_block, check)
