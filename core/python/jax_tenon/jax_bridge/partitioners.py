"""Lowers the two primitives that call back from XLA's partitioner, which Tenon does not have."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax._src import core, sharding_impls
from jax._src.interpreters import mlir
from jax._src.mesh import Mesh, thread_resources
from jax.sharding import NamedSharding
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


def lower_custom_partitioning(ctx: Any, *operands: Any, call: Any, **_: Any) -> Any:
    """The function says what to compute on whole arrays, and is partitioned as any other code is."""
    return mlir.lower_fun(core.jaxpr_as_fun(call), multiple_results=True)(ctx, *operands)


def lower_inspect_sharding(ctx: Any, value: Any, *, callback: Any) -> list[Any]:
    from jax_tenon.compiler.frontend.partitioning import watchers  # most programs never need it

    mesh, devices = _mesh_and_devices(ctx.module_context.axis_context)

    def watcher(serialised: bytes) -> None:
        message = xla_client.OpSharding()
        message.ParseFromString(serialised)
        sharding = xla_client.HloSharding.from_proto(message)
        if mesh.empty:
            callback(sharding_impls.GSPMDSharding(devices, sharding))
        else:
            callback(NamedSharding(mesh, sharding_impls.parse_flatten_op_sharding(sharding, mesh)[0]))

    if len(devices) == 1:
        watcher(xla_client.HloSharding.replicate().to_proto().SerializeToString())
    else:
        ctx.module_context.add_keepalive(watcher)
        key = ir.StringAttr.get(watchers.register(watcher))
        stablehlo.CustomCallOp(
            [], [value], watchers.TARGET, has_side_effect=ir.BoolAttr.get(True), backend_config=key
        )
    return []


def _mesh_and_devices(axes: Any) -> tuple[Any, tuple[Any, ...]]:
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return axes.mesh, tuple(axes.mesh.devices.flat)
    devices, abstract = axes.device_assignment, axes.abstract_mesh
    if abstract is None:
        return thread_resources.env.physical_mesh, devices
    return Mesh(np.array(devices).reshape(abstract.axis_sizes), abstract.axis_names), devices
