"""Offers parts of a program to the backend's libraries, before any is decomposed.

Each kind of pattern has a describer, which finds it in the graph and puts it into its canonical form.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.api.kernel_library import KernelLibrary
from jax_tenon.compiler.graph.ir import Graph
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.transforms.library_calls.attention import describe_attention
from jax_tenon.compiler.transforms.library_calls.describing import Describer
from jax_tenon.compiler.transforms.library_calls.offering import Claims, Offer, Verdict
from jax_tenon.compiler.transforms.library_calls.products import (
    describe_convolution,
    describe_grouped_product,
    describe_product,
)
from jax_tenon.compiler.transforms.library_calls.scaled import describe_scaled_product

__all__ = ["Offer", "Verdict", "claim_library_kernels"]

# Each sees what those before it left, so a pattern comes before the patterns that are parts of it.
DESCRIBERS: tuple[tuple[Op, Describer], ...] = (
    (Op.DOT, describe_attention),
    (Op.DOT, describe_scaled_product),
    (Op.DOT, describe_product),
    (Op.GROUPED_DOT, describe_grouped_product),
    (Op.CONVOLUTION, describe_convolution),
)


def claim_library_kernels(graph: Graph, libraries: Sequence[KernelLibrary], offers: list[Offer]) -> Graph:
    """Replaces each pattern that a library claims by a call of its kernel, and adds to `offers`."""
    claims = Claims(libraries, offers)
    for op, describer in DESCRIBERS:
        graph = claims.rewrite(graph, op, describer)
    return graph
