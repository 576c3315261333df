"""The passes, in order."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache

from jax_tenon.compiler.fusion.layout import choose_layouts
from jax_tenon.compiler.fusion.lower import lower
from jax_tenon.compiler.graph.builder import Rules
from jax_tenon.compiler.graph.ir import Graph
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.printer import format_graph
from jax_tenon.compiler.graph.rewrite import chain, rewrite
from jax_tenon.compiler.graph.types import BOOL
from jax_tenon.compiler.graph.verifier import verify
from jax_tenon.compiler.loops.block import Block
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.compiler.transforms import control_flow
from jax_tenon.compiler.transforms.accuracy import ACCURACY
from jax_tenon.compiler.transforms.complex_numbers import split_complex
from jax_tenon.compiler.transforms.decompose import DECOMPOSITIONS
from jax_tenon.compiler.transforms.fma_contraction import contract_fmas
from jax_tenon.compiler.transforms.library_calls import Offer, claim_library_kernels
from jax_tenon.compiler.transforms.narrow import WIDENING
from jax_tenon.compiler.transforms.simplify import SIMPLIFICATIONS
from jax_tenon.support.dump import dump


def decompose(graph: Graph, rules: Rules) -> Graph:
    return rewrite(graph, rules)


def split_complex_numbers(graph: Graph, rules: Rules) -> Graph:
    values = (*graph.parameters, *graph.walk())
    found = any(
        v.dtype.is_complex or v.op in (Op.REAL, Op.IMAG) or any(t.dtype.is_complex for t in v.types)
        for v in values
    )
    return split_complex(graph, rules) if found else graph


def widen_narrow_types(graph: Graph, rules: Rules) -> Graph:
    mixed = (Op.DOT, Op.GROUPED_DOT)
    found = any(
        x.dtype.is_narrow or (v.op in mixed and (x.dtype is not v.dtype or x.dtype is BOOL))
        for v in graph.walk()
        for x in (v, *v.operands[:2])
    )
    return rewrite(graph, chain(rules, WIDENING)) if found else graph


def restructure_control_flow(graph: Graph, _rules: Rules) -> Graph:
    found = any(value.op in (Op.WHILE, Op.CASE) for value in graph.walk())
    return rewrite(graph, _control_flow_rules()) if found else graph


def fuse_multiply_adds(graph: Graph, _rules: Rules) -> Graph:
    return contract_fmas(graph)


GRAPH_PASSES: tuple[Callable[[Graph, Rules], Graph], ...] = (
    decompose,
    split_complex_numbers,
    widen_narrow_types,
    restructure_control_flow,
    fuse_multiply_adds,
)


@cache
def _control_flow_rules() -> Rules:
    return chain(SIMPLIFICATIONS, control_flow.RULES)


def run_passes(graph: Graph, generator: CodeGenerator, offers: list[Offer]) -> Block:
    """From the frontend's graph to a block of kernels, whose arrays have layouts but no buffers yet."""
    rules = chain(SIMPLIFICATIONS, generator.rules, ACCURACY, DECOMPOSITIONS)
    _inspect("frontend", graph)
    if generator.libraries:
        graph = claim_library_kernels(graph, generator.libraries, offers)
        _inspect(claim_library_kernels.__name__, graph)
    for graph_pass in GRAPH_PASSES:
        graph = graph_pass(graph, rules)
        _inspect(graph_pass.__name__, graph)
    block = lower(graph, generator.lanes)
    choose_layouts(block, generator.lanes)
    dump("stages.txt", lambda: "\n".join(item.describe() for item in block.walk() if isinstance(item, Stage)))
    generator.make_kernels(block)
    return block


def _inspect(name: str, graph: Graph) -> None:
    dump(f"{name}.txt", lambda: format_graph(graph))
    if os.environ.get("TENON_VERIFY") == "on":
        verify(graph)
