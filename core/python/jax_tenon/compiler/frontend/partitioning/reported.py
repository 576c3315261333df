"""Converts a Shardy sharding to XLA's `OpSharding` proto, which PJRT reports for parameters and outputs."""

from __future__ import annotations

import math

from jaxlib.xla_client import OpSharding

from jax_tenon.compiler.frontend.meshes import Sharding


def serialised(sharding: Sharding | None) -> bytes:
    message = OpSharding()
    message.type = OpSharding.Type.REPLICATED
    if sharding is not None and sharding.mesh.owner is not None:
        message.type = OpSharding.Type.MAXIMAL
        message.tile_assignment_dimensions = [1]
        message.tile_assignment_devices = [sharding.mesh.owner]
    elif sharding is not None and (math.prod(sharding.parts) > 1 or sharding.unreduced):
        mesh, used = (
            sharding.mesh,
            [axis for axes in (*sharding.dimensions, sharding.unreduced) for axis in axes],
        )
        copies = mesh.others(used)
        last = {OpSharding.Type.UNREDUCED: sharding.unreduced, OpSharding.Type.REPLICATED: copies}
        sizes = {kind: math.prod(axis.size for axis in axes) for kind, axes in last.items() if axes}
        message.type = OpSharding.Type.OTHER
        message.tile_assignment_dimensions = [*sharding.parts, *sizes.values()]
        message.tile_assignment_devices = sharding.partitions()
        if sharding.unreduced:
            message.last_tile_dims = list(sizes)
        else:
            message.replicate_on_last_tile_dim = bool(copies)
    return bytes(message.SerializeToString())
