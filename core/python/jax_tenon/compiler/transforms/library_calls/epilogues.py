"""Epilogue fusion: finds the elementwise ops after a matmul that a library kernel can apply itself."""

from __future__ import annotations

import heapq
from dataclasses import replace

from jax_tenon.api.kernel_library import EpilogueStep, MatrixProduct
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.transforms.library_calls.matching import (
    Match,
    Uses,
    is_broadcast_along,
    is_reshape,
    source,
)

_OPS = frozenset(
    {Op.CONVERT, Op.NEG, Op.ABS, Op.EXP, Op.TANH, Op.LOGISTIC, Op.ERF}
    | {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAX, Op.MIN}
)
_MAX_VALUES = 24
_MAX_OPERANDS = 4


def with_epilogue(bare: Match, dot: Value, uses: Uses) -> Match | None:
    """The match with the longest epilogue whose intermediate values have no users outside it, if any."""
    if dot.dtype.is_complex:
        return None
    fusible = _fusible_users(dot, uses)
    for last in reversed(fusible[1:]):
        group = _backward_slice(last, fusible)
        inputs = {x for value in group[1:] for x in value.operands if x not in group and x.splat is None}
        is_closed = all(uses.only_within(value, group) for value in group[:-1])
        if is_closed and len(inputs) <= _MAX_OPERANDS and last.op in _OPS:
            return _fused_match(bare, group)
    return None


def _fusible_users(dot: Value, uses: Uses) -> list[Value]:
    """The dot and its transitive elementwise users, in topological order."""
    found: list[Value] = []
    waiting, seen = [(uses.position[dot], dot)], {dot}
    while waiting and len(found) < _MAX_VALUES:
        found.append(heapq.heappop(waiting)[1])
        for user in uses.users[found[-1]]:
            fits = (user.op in _OPS and user.dtype.is_float) or is_reshape(user)
            if fits and user not in seen and user not in uses.covered:
                seen.add(user)
                heapq.heappush(waiting, (uses.position[user], user))
    return found


def _backward_slice(last: Value, fusible: list[Value]) -> list[Value]:
    wanted = {last}
    for value in reversed(fusible):
        if value in wanted:
            wanted.update(value.operands)
    return [value for value in fusible if value in wanted]


def _fused_match(bare: Match, group: list[Value]) -> Match:
    matmul = bare.pattern
    assert isinstance(matmul, MatrixProduct)
    steps, operands = [EpilogueStep("total", group[0].dtype.name)], list(bare.operands)
    numbers = {group[0]: 0}

    def add(value: Value, step: EpilogueStep) -> None:
        numbers[value] = len(steps)
        steps.append(step)

    for value in group[1:]:
        if value.op not in _OPS:
            numbers[value] = numbers[value.operands[0]]
            continue
        for x in value.operands:
            if x in numbers:
                continue
            if x.splat is not None:
                add(x, EpilogueStep("constant", x.dtype.name, number=float(x.splat)))
            else:
                kind, operand = _classify_input(x, matmul)
                operands.append(operand)
                add(x, EpilogueStep(kind, x.dtype.name))
        add(value, EpilogueStep(value.op.value, value.dtype.name, tuple(numbers[x] for x in value.operands)))
    pattern = replace(matmul, result_type=group[-1].dtype.name, epilogue=tuple(steps))
    return Match(pattern, tuple(operands), bare.flops, replaces=group[-1], covers=group)


def _classify_input(x: Value, p: MatrixProduct) -> tuple[str, Value]:
    """Whether an epilogue input varies by "column" (a bias), "row" or "element", and its compact array."""
    whole = a.reshape(x, (p.batch, p.rows, p.columns))
    if is_broadcast_along(x, p.columns, p.batch * p.rows):
        return "column", source(a.at(whole, 0, 0, slice(None)))
    if is_broadcast_along(x, 1, p.columns) and is_broadcast_along(x, p.rows * p.columns, p.batch):
        return "row", source(a.at(whole, 0, slice(None), 0))
    return "element", source(x)
