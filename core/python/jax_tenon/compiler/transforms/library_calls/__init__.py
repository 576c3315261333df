"""Pattern matching for libraries: offers matmuls, convolutions and attention before decomposition.

Each kind of pattern has a matcher, which finds it in the graph and puts it into canonical form.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.api.kernel_library import KernelLibrary
from jax_tenon.compiler.graph.ir import Graph
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.transforms.library_calls.attention import match_attention
from jax_tenon.compiler.transforms.library_calls.claims import Claims, Offer, Verdict
from jax_tenon.compiler.transforms.library_calls.matching import Matcher
from jax_tenon.compiler.transforms.library_calls.matmul import (
    match_convolution,
    match_grouped_matmul,
    match_matmul,
)
from jax_tenon.compiler.transforms.library_calls.scaled_matmul import match_scaled_matmul

__all__ = ["Offer", "Verdict", "claim_library_kernels"]

# Matchers run in order on what is still unclaimed, so a pattern comes before the patterns it contains.
MATCHERS: tuple[tuple[Op, Matcher], ...] = (
    (Op.DOT, match_attention),
    (Op.DOT, match_scaled_matmul),
    (Op.DOT, match_matmul),
    (Op.GROUPED_DOT, match_grouped_matmul),
    (Op.CONVOLUTION, match_convolution),
)


def claim_library_kernels(graph: Graph, libraries: Sequence[KernelLibrary], offers: list[Offer]) -> Graph:
    """Replaces each pattern that a library claims by a call of its kernel, and adds to `offers`."""
    claims = Claims(libraries, offers)
    for op, matcher in MATCHERS:
        graph = claims.rewrite(graph, op, matcher)
    return graph
