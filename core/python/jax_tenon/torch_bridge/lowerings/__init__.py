"""JAX functions for ATen's ops. Importing this fills the table."""

from jax_tenon.torch_bridge.lowerings import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    reductions,
    shapes,
    windows,
)
from jax_tenon.torch_bridge.lowerings.table import LOWERINGS, Check, Lowering, Site, jax_type, lowering_of

__all__ = ["LOWERINGS", "Check", "Lowering", "Site", "jax_type", "lowering_of"]
