"""Replaces each use of `custom_partitioning` by the code that its callback gives for the chosen shardings."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from jaxlib.mlir import ir

from jax_tenon.compiler.frontend.meshes import Sharding
from jax_tenon.compiler.frontend.partitioning.editing import create, kind, replace_op
from jax_tenon.compiler.frontend.partitioning.reported import serialised

# A composite of this name has the attributes `key` and `rule`. Its decomposition works on whole arrays, and
# serves where the callback is gone, as in a saved executable.
COMPOSITE = "tenon.custom_partitioning"
# From the serialised shardings of the operands and results to the text of a module that computes them.
Partitioner: TypeAlias = Callable[[list[bytes]], str]
_partitioners: WeakValueDictionary[str, Partitioner] = WeakValueDictionary()


def register(partitioner: Partitioner) -> str:
    """Holds it weakly, and returns the `key`: unique, so that caches miss."""
    key = uuid.uuid4().hex
    _partitioners[key] = partitioner
    return key


def partitioner_of(op: Any) -> Partitioner | None:
    if kind(op) != "composite" or op.attributes["name"].value != COMPOSITE:
        return None
    return _partitioners.get(op.attributes["composite_attributes"]["key"].value)


def make_opaque(op: Any) -> Any:
    """composite  ->  a custom call with its sharding rule, through which shardings can propagate."""
    rule = op.attributes["composite_attributes"]["rule"].value
    attributes = {"sdy.sharding_rule": rule} if rule else {}
    call = create(op, "@" + COMPOSITE, op.operands, [x.type for x in op.results], attributes)
    replace_op(op, call.results)
    return call


def substitute(module: Any, op: Any, shardings: Sequence[Sharding | None]) -> None:
    """composite  ->  call(main of the partitioner's module)"""
    partitioner, suffix = partitioner_of(op), uuid.uuid4().hex
    assert partitioner is not None
    text = partitioner(list(map(serialised, shardings)))
    names = "|".join(map(re.escape, re.findall(r"(?:func\.func \w+|sdy\.mesh) @([\w.$]+)", text)))
    given = ir.Module.parse(re.sub(rf"@({names})(?![\w.$])", rf"@\1_{suffix}", text))
    for view in list(given.body.operations):
        view.operation.move_before(module.body.operations[0])
    callee = {"callee": f"@main_{suffix}"}
    replace_op(op, create(op, "func.call", op.operands, [x.type for x in op.results], callee).results)
