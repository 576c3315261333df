"""Decides which MLPs to replace, and replaces them."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, replace
from typing import Any

from jax.interpreters.mlir import merge_mlir_modules
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from jax_tenon.forwarding import Finding, Rewritten, parse_module
from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.rewriting import values as v
from jax_tenon_tpu.rewriting.activations import ELEMENTWISE
from jax_tenon_tpu.rewriting.costs import copy_traffic, expected_rows, unfused_traffic
from jax_tenon_tpu.rewriting.lowering import kernel_module, kernel_traffic
from jax_tenon_tpu.rewriting.matching import Candidate, Match, find_candidate, match
from jax_tenon_tpu.rewriting.program import Program
from jax_tenon_tpu.rewriting.recipes import AnyTiles, Recipe, operand_type
from jax_tenon_tpu.rewriting.stacks import over_stacks
from jax_tenon_tpu.rewriting.tunable import RecipeAlone
from jax_tenon_tpu.rewriting.values import MismatchError, Op, Value

_BYTECODE_MAGIC = b"ML\xefR"


@dataclass(frozen=True)
class _Plan:
    candidate: Candidate
    match: Match
    recipe: Recipe
    saving: int
    rows: int
    tiles: AnyTiles | None = None  # until it is chosen


def fuse(code: bytes, chip: Chip, interpret: bool) -> Rewritten:
    module = parse_module(code)
    with module.context, ir.Location.unknown():
        program = Program(module)
        plans, reasons, matched = [], {}, set()
        for product, obstacle in program.products():
            if (candidate := find_candidate(product)) is not None:
                try:
                    found = match(candidate, program.functions)
                    matched.add(candidate)
                    plan, reasons[candidate] = _plan(candidate, found, obstacle, program, chip)
                    plans.append(plan)
                except MismatchError as mismatch:
                    reasons[candidate] = str(mismatch)
        chosen = _choose(plans, reasons, chip, interpret)
        findings = _findings(reasons, matched, chosen)
        if not chosen:
            return Rewritten(code, findings)
        _replace(module, chosen, chip, interpret)
        return Rewritten(_serialised_like(code, module), findings)


def _plan(
    candidate: Candidate, found: Match, obstacle: str, program: Program, chip: Chip
) -> tuple[_Plan, str]:
    if obstacle:
        raise MismatchError(obstacle)
    rows = expected_rows(found, program)
    before, options = unfused_traffic(found, chip, rows), []
    for each in filter(None, (found, over_stacks(found))):
        if (traffic := kernel_traffic(recipe := Recipe.of(each), chip, rows)) is not None:
            copies = copy_traffic(each, program)
            options.append((traffic + copies, copies, each, recipe))
    if not options:
        raise MismatchError(f"the kernel has no tiles for these shapes that fit the VMEM of {chip.name}")
    after, copies, found, recipe = min(options, key=lambda option: option[0])
    reason = f"HBM traffic is {before:,} bytes unfused and {after:,} fused"
    if found.down.group_sizes is not None:
        reason += f" with {rows:,} rows in groups"
    if copies:
        reason += f", of which {copies:,} copy weights that are sliced, transposed or converted"
    if after >= before:
        raise MismatchError(f"nothing to gain: {reason}")
    return _Plan(candidate, found, recipe, before - after, rows), reason


def _choose(plans: list[_Plan], reasons: dict[Candidate, str], chip: Chip, interpret: bool) -> list[_Plan]:
    """In a chain of layers, a product could end one MLP or begin the next. Notes why a plan is dropped."""
    chosen: list[_Plan] = []
    taken: set[Op] = set()
    for plan in sorted(plans, key=lambda x: -x.saving):
        if not taken.isdisjoint(plan.match.ops):
            reasons[plan.candidate] = "it shares a product with an MLP that gains more"
            continue
        if (tiles := RecipeAlone(chip, interpret, plan.recipe, plan.rows).tuned()) is None:
            reasons[plan.candidate] = "tuning found it faster unfused"
            taken |= plan.match.ops
            continue
        try:
            kernel_module(plan.recipe, chip, interpret, tiles)
        except NotImplementedError as error:
            reasons[plan.candidate] = f"Pallas cannot lower the kernel: {str(error).splitlines()[0]}"
            continue
        chosen.append(replace(plan, tiles=tiles))
        taken |= plan.match.ops
    return chosen


def _findings(
    reasons: dict[Candidate, str], matched: set[Candidate], chosen: list[_Plan]
) -> tuple[Finding, ...]:
    """Leaves out a candidate that merely spans the gap between an MLP and its neighbour."""
    fused = {plan.candidate for plan in chosen}
    taken = {op for candidate in fused for op in candidate.products}
    starts, ends = {op for x in matched for op in x.firsts}, {x.last for x in matched}

    def is_gap(candidate: Candidate) -> bool:
        if candidate.last in taken or taken.issuperset(candidate.firsts):
            return True
        return candidate not in matched and (
            candidate.last in starts or not ends.isdisjoint(candidate.firsts)
        )

    return tuple(
        Finding(str(candidate), _origin(candidate.last), candidate in fused, reason)
        for candidate, reason in reasons.items()
        if candidate in fused or not is_gap(candidate)
    )


def _origin(op: Op) -> str:
    """JAX's name for the op, and the user's line."""
    text = str(op.location)
    names = re.findall(r'"([^"]*dot[^"]*)"\(', text)[:1] or re.findall(r'"([^"]*)"\(', text)[:1]
    lines = [f"{file}:{line}" for file, line in re.findall(r'"([^"]*)":(\d+):', text)[:1]]
    return " at ".join(names + lines)


def _replace(module: Any, plans: list[_Plan], chip: Chip, interpret: bool) -> None:
    symbols: dict[tuple[Recipe, AnyTiles | None], str] = {}
    calls = []
    for plan in plans:
        if (key := (plan.recipe, plan.tiles)) not in symbols:
            kernel = ir.Module.parse(kernel_module(plan.recipe, chip, interpret, plan.tiles))
            symbols[key] = merge_mlir_modules(module, "tenon_mlp", kernel)
        calls.append(_call(symbols[key], plan.match))
    # Only now, because the result of one may be an operand of another.
    for plan, call in zip(plans, calls, strict=True):
        plan.match.down.result.replace_all_uses_with(call.result)
    replaced = {op for plan in plans for op in plan.match.ops}
    pure = ELEMENTWISE | {"constant", "broadcast_in_dim", "reshape", "transpose", "slice", "dynamic_slice"}
    for block in {call.operation.block for call in calls}:
        v.erase_unused(op for op in v.ops_of(block) if op in replaced or v.kind(op) in pure)
    passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
    module.operation.verify()


def _narrowed(value: Value) -> Value:
    """A size or an index that is too large for int32 must stay too large, and not wrap."""
    dtype = v.dtype(value)
    if operand_type(dtype) == dtype:
        return value
    if dtype.itemsize >= 4:
        low, high = (v.integer(x, value.type.element_type) for x in (0, 2**31 - 1))
        value = stablehlo.clamp(low, value, high)
    return stablehlo.convert(ir.RankedTensorType.get(v.shape(value), ir.IntegerType.get_signless(32)), value)


def _call(symbol: str, found: Match) -> Op:
    with found.down.product.location, ir.InsertionPoint(found.down.ops[-1]):
        operands, callee = [_narrowed(x) for x in found.operands], ir.FlatSymbolRefAttr.get(symbol)
        return ir.Operation.create("func.call", [found.down.result.type], operands, {"callee": callee})


def _serialised_like(code: bytes, module: Any) -> bytes:
    if not code.startswith(_BYTECODE_MAGIC):
        return str(module.operation.get_asm(enable_debug_info=True)).encode()
    if version := re.search(rb"StableHLO_v(\d+\.\d+\.\d+)", code[:64]):
        return bytes(stablehlo.serialize_portable_artifact(module, version[1].decode(), True))
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()
