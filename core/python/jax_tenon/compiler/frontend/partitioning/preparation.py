"""Rewrites or refuses what Shardy's passes cannot handle, before sharding propagation."""

from __future__ import annotations

import math
import re
from typing import Any

from jaxlib.mlir import ir

from jax_tenon.api.errors import InvalidProgramError, UnsupportedError
from jax_tenon.compiler.frontend.attributes import optional
from jax_tenon.compiler.frontend.custom_calls import GLOBAL_SIZE
from jax_tenon.compiler.frontend.partitioning import watchers
from jax_tenon.compiler.frontend.partitioning.editing import (
    create,
    discard,
    kind,
    operations,
    replace_op,
    shape,
)
from jax_tenon.compiler.frontend.partitioning.placement import Placement
from jax_tenon.compiler.frontend.partitioning.rules import (
    batched_call_rule,
    has_builtin_rule,
    is_batched_call,
    ragged_dot_rule,
    replicated_rule,
)
from jax_tenon.compiler.frontend.ragged import dimension_numbers

# On a custom call with a maximal sharding: the one partition that makes it.
OWNER = "tenon.owner"
# Prefixes the target of a custom call that has no built-in sharding rule. Shardy crashes on one that
# only shares its name with a call of XLA's.
FOREIGN = "@tenon.foreign."
_GSPMD_ANNOTATION = re.compile(r'^".*(devices|manual|maximal)|xla\.sdy\.\w*sharding')
_AS_CALLS = {"chlo.erf": "@mhlo.erf", "chlo.top_k": "@mhlo.topk", "chlo.ragged_dot": "@tenon.ragged_dot"}


def prepare(module: Any, partitions: int) -> None:
    text = module.operation.get_asm(large_elements_limit=1, large_resource_limit=1)
    if re.search(r"tensor<(\d+x)*[?*]", text):
        raise UnsupportedError("The shapes of a sharded program must be known when it is compiled.")
    placement = Placement(module)
    for mesh in placement.meshes.named.values():
        if mesh.size not in (1, partitions) or any(number >= partitions for number in mesh.order):
            raise InvalidProgramError(f"the mesh {mesh.reference} does not suit {partitions} partitions")
    for op in operations(module.operation):
        _refuse_gspmd(op.attributes)
        name = kind(op)
        if name == "func.func":
            _prepare_function(placement, op)
        elif name == "composite":
            _lower_composite(op)
        elif name == "sdy.sharding_constraint":
            (sharding,) = placement.of_results(op)
            if sharding is not None and sharding.mesh.owner is not None:
                replace_op(op, list(op.operands))
        elif optional(op, "sdy.sharding") is not None:
            owners = [x.mesh.owner for x in placement.of_results(op) if x and x.mesh.owner is not None]
            if owners and name.startswith("@") and not runs_on_shards(op):
                op.attributes[OWNER] = ir.Attribute.parse(str(owners[0]))
            if owners or not len(op.results):
                discard(op, "sdy.sharding")
    for op in list(operations(module.operation)):
        name = kind(op)
        if name == "if":
            _as_case(op)
        elif name.startswith("@"):
            _prepare_call(op, name)
        elif (
            name in ("all_reduce", "all_gather", "all_to_all", "collective_broadcast")
            and len(op.operands) > 1
        ):
            op.attributes["sdy.sharding_rule"] = replicated_rule(op)  # Shardy's assumes one shape


def runs_on_shards(op: Any) -> bool:
    """Whether it is a callback with `partitioned=True`, which each device makes with its own shards."""
    return re.search(r"xla_ffi_partitioned_python_\w+_callback$", kind(op)) is not None


def _prepare_call(op: Any, name: str) -> None:
    if name == "@CustomSPMDPartitioning":
        raise UnsupportedError("Tenon cannot call a custom partitioner that was lowered for another backend.")
    if (rule := batched_call_rule(op)) is not None:
        op.attributes["sdy.sharding_rule"] = rule
    if is_batched_call(op) and len(op.operands):
        op.attributes[GLOBAL_SIZE] = ir.Attribute.parse(str(math.prod(shape(op.operands[0]))))
    if name == "@tenon.ragged_dot":
        try:
            rule = ragged_dot_rule(op, dimension_numbers(op.attributes["dimension_numbers"]))
        except (LookupError, TypeError, ValueError) as error:
            raise InvalidProgramError(f"a call of {name} is malformed: {error!r}") from None
        op.attributes["sdy.sharding_rule"] = rule
    elif name not in ("@AllocateBuffer", "@" + watchers.TARGET) and not has_builtin_rule(op):
        op.attributes["call_target_name"] = ir.StringAttr.get(FOREIGN[1:] + name[1:])


def _refuse_gspmd(attributes: Any) -> None:
    texts = (
        str(attributes[key]) for key in ("mhlo.sharding", "mhlo.frontend_attributes") if key in attributes
    )
    if any(map(_GSPMD_ANNOTATION.search, texts)):
        raise UnsupportedError(
            "Tenon partitions programs with Shardy, and this one is annotated for GSPMD. "
            "Lower or export it with jax_use_shardy_partitioner on, which is the default."
        )


def _prepare_function(placement: Placement, function: Any) -> None:
    for key in ("arg_attrs", "res_attrs"):
        for position, attributes in enumerate(optional(function, key) or ()):
            _refuse_gspmd(attributes)
            sharding = placement.of_signature(function, key, position)
            if sharding is not None and sharding.mesh.owner is not None:
                raise UnsupportedError(
                    "A sharded program's arguments and results must be on all its devices."
                )


def _lower_composite(op: Any) -> None:
    """composite  ->  a custom call if the graph IR has the op, or else a call of its decomposition."""
    target, types = _AS_CALLS.get(op.attributes["name"].value), [x.type for x in op.results]
    given = optional(op, "composite_attributes")
    if target is None:
        attributes = {"callee": op.attributes["decomposition"]}
    elif target == "@tenon.ragged_dot":
        attributes = {"dimension_numbers": given["ragged_dot_dimension_numbers"]}
    else:
        attributes = {} if given is None else {"mhlo.attributes": given}
    call = create(op, target or "func.call", op.operands, types, attributes)
    replace_op(op, call.results)


def _as_case(op: Any) -> None:
    """if(p, f, g)  ->  case(int32(p), g, f). Shardy propagates through `case` only."""
    index = create(op, "convert", op.operands, [ir.Type.parse("tensor<i32>")]).result
    case = create(op, "case", [index], [x.type for x in op.results], regions=2)
    for old, new in zip(op.regions, reversed(list(case.regions)), strict=True):
        old.blocks[0].append_to(new)
    replace_op(op, case.results)
