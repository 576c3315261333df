"""Lowerings that keep an op whole for Tenon where JAX would expand it."""

from __future__ import annotations

import functools
from typing import Any

from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jax._src.lax import lax


@functools.cache
def install(platform: str) -> None:
    """`platform` is the name that a Tenon client reports, which the stock client may share."""
    mlir.register_lowering(lax.ragged_dot_general_p, _lower_ragged_dot, platform=platform)


def _is_for_tenon(ctx: Any) -> bool:
    """An exported module may run anywhere, so it keeps JAX's own lowerings."""
    module = ctx.module_context
    if module.lowering_parameters.for_export or len(module.platforms) != 1:
        return False
    client = module.backend or xla_bridge.backends().get(module.platforms[0])
    return client is not None and "tenon" in client.platform_version


def _lower_ragged_dot(ctx: Any, *operands: Any, **params: Any) -> Any:
    if not _is_for_tenon(ctx):
        return mlir._lowerings[lax.ragged_dot_general_p].rule(ctx, *operands, **params)
    # The rule that JAX uses for TPUs. Its common rule expands into masked dense products.
    return lax._ragged_dot_general_lower(ctx, *operands, platform="tenon", **params)
