"""The blocks of a module in which a kernel could run, and how values reach them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jaxlib.mlir import ir

from jax_tenon_tpu.rewriting import values as v
from jax_tenon_tpu.rewriting.activations import is_plain
from jax_tenon_tpu.rewriting.products import PRODUCTS
from jax_tenon_tpu.rewriting.values import Op, Value

_CONTROL = frozenset({"while", "case", "if", "sdy.named_computation"})
_WORTH_INLINING = PRODUCTS | {"slice", "dynamic_slice", "transpose"}
_PARTITIONED = (
    "the program is partitioned, and XLA cannot partition a kernel. "
    "Put the MLP in a `shard_map` over all axes of the mesh"
)
_ELSEWHERE = "it is placed off the TensorCore"


class Program:
    """Making one inlines the functions that could be part of an MLP, as XLA would later."""

    def __init__(self, module: Any) -> None:
        top = v.ops_of(module.body)
        self.functions = {op.attributes["sym_name"].value: op for op in top if op.name == "func.func"}
        self._meshes = {op.attributes["sym_name"].value: op for op in top if op.name == "sdy.mesh"}
        self._callers: dict[Op, list[Op]] = defaultdict(list)
        self._inlinable: dict[str, bool] = {}
        self._kinds: dict[Op, set[str]] = {}
        self._visited: set[tuple[str, frozenset[str], str]] = set()
        self._obstacles: dict[Op, str] = {}  # of each product; empty if a kernel can run there
        self._shard_maps: dict[Op, Op] = {}  # the innermost around each product
        self._entered: list[Op] = []
        entry = self.functions.get("main") or next(iter(self.functions.values()))
        self._visit(v.body(entry), frozenset(), _PARTITIONED if self._is_partitioned(module) else "")

    def products(self) -> Iterator[tuple[Op, str]]:
        """In the order of each block, each with the reason why no kernel can run there, if any."""
        yield from self._obstacles.items()

    def shard_map_of(self, product: Op) -> Op | None:
        return self._shard_maps.get(product)

    def kinds_within(self, outer: Op) -> set[str]:
        """The kinds of op in its regions, and in the functions that they call."""
        if outer not in self._kinds:
            kinds = self._kinds[outer] = set()
            for op in (op for region in outer.regions for block in region.blocks for op in v.ops_of(block)):
                kinds.add(v.kind(op))
                inner = self.functions[op.attributes["callee"].value] if op.name == "func.call" else op
                if len(inner.regions):
                    kinds |= self.kinds_within(inner)
        return self._kinds[outer]

    def makers(self, value: Value) -> Iterator[Op | None]:
        """The ops that compute the value, in whichever caller that happens."""
        value = v.behind(value, "reshape", "sdy.sharding_constraint")
        if (op := v.producer(value)) is not None:
            yield op
            return
        owner = value.owner.owner.operation
        entries = [owner] if owner.name.startswith("sdy.") else self._callers.get(owner, [])
        for entry in entries:
            yield from self.makers(entry.operands[ir.BlockArgument(value).arg_number])

    def _is_partitioned(self, module: Any) -> bool:
        if (count := v.attribute(module.operation, "mhlo.num_partitions")) is not None:
            return bool(count.value > 1)
        if any(math.prod(_axes(mesh.attributes["mesh"]).values()) > 1 for mesh in self._meshes.values()):
            return True
        return "mhlo.sharding" in module.operation.get_asm(large_elements_limit=1)

    def _visit(self, block: Any, manual: frozenset[str], obstacle: str) -> None:
        self._inline_calls(block)
        for op in v.ops_of(block):
            name = v.kind(op)
            if name in PRODUCTS:
                self._obstacles[op] = self._obstacles.get(op) or _placement(op) or obstacle
                if self._entered:
                    self._shard_maps[op] = self._entered[-1]
            elif name == "func.call":
                callee, inner = op.attributes["callee"].value, _placement(op) or obstacle
                self._callers[self.functions[callee]].append(op)
                if (callee, manual, inner) not in self._visited and self.functions[callee].regions[0].blocks:
                    self._visited.add((callee, manual, inner))
                    self._visit(v.body(self.functions[callee]), manual, inner)
            elif name == "sdy.manual_computation":
                axes = manual | set(re.findall(r'"([^"]*)"', str(op.attributes["manual_axes"])))
                is_local = obstacle == _PARTITIONED and self._covers_mesh(op, axes)
                self._entered.append(op)
                self._visit(v.body(op), axes, "" if is_local else obstacle)
                self._entered.pop()
            elif name in _CONTROL:
                for region in op.regions:
                    self._visit(region.blocks[0], manual, _placement(op) or obstacle)

    def _covers_mesh(self, op: Op, axes: frozenset[str]) -> bool:
        names = re.findall(r"@([\w.$]+)", f"{op.attributes['in_shardings']} {op.attributes['out_shardings']}")
        meshes = [_axes(self._meshes[name].attributes["mesh"]) for name in names]
        return any(meshes) and all(axes.issuperset(mesh) for mesh in meshes)

    def _inline_calls(self, block: Any) -> None:
        for call in v.ops_of(block):
            if call.name == "func.call" and len(call.attributes) == 1 and self._can_inline(call):
                _inline(call, v.body(self.functions[call.attributes["callee"].value]))

    def _can_inline(self, call: Op) -> bool:
        name = call.attributes["callee"].value
        if name not in self._inlinable:
            function = self.functions[name]
            self._inlinable[name] = False
            has_layouts = any("shard" in str(v.attribute(function, x)) for x in ("arg_attrs", "res_attrs"))
            if function.regions[0].blocks and not has_layouts:
                self._inline_calls(v.body(function))
                self._inlinable[name] = is_plain(v.body(function), self.functions, _WORTH_INLINING) and all(
                    op.name != "func.call" for op in v.ops_of(v.body(function))
                )
        return self._inlinable[name]


def _axes(mesh: Any) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(r'"([^"]*)"=(\d+)', str(mesh))}


def _placement(op: Op) -> str:
    is_placed = re.search(r'_xla_compute_type = "(?!dense)', str(v.attribute(op, "mhlo.frontend_attributes")))
    return _ELSEWHERE if is_placed else ""


def _inline(call: Op, block: Any) -> None:
    *ops, terminator = v.ops_of(block)
    renamed, copies = dict(zip(block.arguments, call.operands, strict=True)), []
    for op in ops:
        copy = op.clone(ir.InsertionPoint(call)).operation
        for i, operand in enumerate(op.operands):
            copy.operands[i] = renamed[operand]
        with suppress(AttributeError):  # older bindings cannot set it
            copy.location = ir.Location.callsite(op.location, [call.location])
        renamed.update(zip(op.results, copy.results, strict=True))
        copies.append(copy)
    for result, returned in zip(call.results, terminator.operands, strict=True):
        result.replace_all_uses_with(renamed[returned])
    call.erase()
    v.erase_unused(copies)
