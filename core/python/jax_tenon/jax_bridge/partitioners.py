"""Lowers the two primitives that call back from XLA's partitioner, so that they call back from Tenon's."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax._src import api_util, core, sharding_impls
from jax._src import custom_partitioning_sharding_rule as sharding_rules
from jax._src.interpreters import mlir
from jax._src.mesh import Mesh, thread_resources
from jax.sharding import NamedSharding
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


def lower_custom_partitioning(ctx: Any, *operands: Any, call: Any, **params: Any) -> Any:
    """A composite, whose callback the partitioner runs once it has the shardings. In `shard_map`, a call."""
    from jax_tenon.compiler.frontend.partitioning import partitioners  # most programs never need it

    whole, axes = core.jaxpr_as_fun(call), ctx.module_context.axis_context
    mesh, devices = _mesh_and_devices(axes)
    if isinstance(axes, sharding_impls.SPMDAxisContext) or len(devices) == 1 or not params["partition"]:
        return mlir.lower_fun(whole, multiple_results=True)(ctx, *operands)

    count, has_x64 = len(operands), jax.config.values["jax_enable_x64"]

    def partitioner(serialised: list[bytes]) -> str:
        shardings = (_decoded(x, mesh if params["decode_shardings"] else None, devices) for x in serialised)
        avals = zip((*call.in_avals, *call.out_avals), shardings, strict=True)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_in_full(y, x.ndim)) for x, y in avals]
        with jax.enable_x64(has_x64):  # the compiler may have a thread of its own
            return _partitioned_module(params, mesh, shapes[:count], shapes[count:])

    ctx.module_context.add_keepalive(partitioner)
    results = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in ctx.avals_out]
    rule = _rule_text(params, mesh, [x.type for x in operands], results)
    composite = jax.lax.composite(lambda *x, **_: tuple(whole(*x)), partitioners.COMPOSITE)
    key = partitioners.register(partitioner)
    return mlir.lower_fun(lambda *x: composite(*x, key=key, rule=rule), multiple_results=True)(ctx, *operands)


def _rule_text(params: dict[str, Any], mesh: Any, operands: list[Any], results: list[Any]) -> str:
    rule, sizes = params["sharding_rule"], {}
    if callable(rule):
        rule = rule(*params["static_args"], mesh, operands, results)
        rule, sizes = rule if isinstance(rule, list | tuple) else (rule, {})
    if isinstance(rule, str):
        rule = sharding_rules.str_to_sdy_sharding_rule(rule, **sizes)
    return "" if rule is None else str(sharding_rules.sdy_sharding_rule_to_mlir(rule, operands, results))


def _partitioned_module(params: dict[str, Any], mesh: Any, operands: list[Any], results: list[Any]) -> str:
    """The user's function for one shard, under `shard_map`."""
    inputs, outputs = params["in_tree"], params["out_tree"]
    mesh, on_shards, result_shardings, operand_shardings = params["partition"](
        *params["static_args"], mesh, inputs.unflatten(operands), outputs.unflatten(results)
    )
    mesh = Mesh(mesh.devices, mesh.axis_names)  # of automatic axes, so that any operand is resharded

    def specs(tree: Any, shardings: Any, shapes: list[Any]) -> tuple[Any, ...]:
        flat = api_util.flatten_axes("shardings", tree, shardings)
        pairs = zip(flat, shapes, strict=True)
        return tuple(_spec(x._to_xla_hlo_sharding(y.ndim), mesh) for x, y in pairs)

    mapped = jax.shard_map(
        lambda *x: tuple(jax.tree.leaves(on_shards(*inputs.unflatten(x)))),
        mesh=mesh,
        in_specs=specs(inputs, operand_shardings, operands),
        out_specs=specs(outputs, result_shardings, results),
        check_vma=False,
    )
    with jax.set_mesh(mesh):
        lowered = jax.jit(mapped, keep_unused=True).lower(
            *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        )
    found, wanted = ([(x.shape, x.dtype) for x in each] for each in (lowered.out_info, results))
    if found != wanted:
        raise ValueError(f"Mismatch in result shapes. The partitioned function gives {found}, not {wanted}.")
    return lowered.as_text()


def _spec(sharding: Any, mesh: Any) -> Any:
    return sharding_impls.parse_flatten_op_sharding(sharding, mesh)[0]


def _decoded(serialised: bytes, mesh: Any, devices: tuple[Any, ...]) -> Any:
    message = xla_client.OpSharding()
    message.ParseFromString(serialised)
    sharding = xla_client.HloSharding.from_proto(message)
    if mesh is None or mesh.empty:
        return sharding_impls.GSPMDSharding(devices, sharding)
    return NamedSharding(mesh, _spec(sharding, mesh))


def _in_full(sharding: Any, rank: int) -> Any:
    """With an entry for every axis, which callbacks index."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    return NamedSharding(sharding.mesh, jax.P(*sharding.spec, *[None] * (rank - len(sharding.spec))))


def lower_inspect_sharding(ctx: Any, value: Any, *, callback: Any) -> list[Any]:
    from jax_tenon.compiler.frontend.partitioning import watchers  # most programs never need it

    mesh, devices = _mesh_and_devices(ctx.module_context.axis_context)

    def watcher(serialised: bytes) -> None:
        callback(_decoded(serialised, mesh, devices))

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
