"""Finds the elementwise work after a product that its kernel can do before it stores the result."""

from __future__ import annotations

import heapq
from dataclasses import replace

from jax_tenon.api.kernel_library import EpilogueStep, MatrixProduct
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.transforms.library_calls.describing import (
    Described,
    Uses,
    only_reshapes,
    repeats,
    source,
)

_OPS = frozenset(
    {Op.CONVERT, Op.NEG, Op.ABS, Op.EXP, Op.TANH, Op.LOGISTIC, Op.ERF}
    | {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAX, Op.MIN}
)
_MAX_VALUES = 24
_MAX_OPERANDS = 4


def with_epilogue(bare: Described, total: Value, uses: Uses) -> Described | None:
    """The longest epilogue that leaves none of its own values wanted by anything else."""
    if total.dtype.is_complex:
        return None
    followers = _followers(total, uses)
    for last in reversed(followers[1:]):
        group = _leading_to(last, followers)
        inputs = {x for value in group[1:] for x in value.operands if x not in group and x.splat is None}
        is_closed = all(uses.only_within(value, group) for value in group[:-1])
        if is_closed and len(inputs) <= _MAX_OPERANDS and last.op in _OPS:
            return _described(bare, group)
    return None


def _followers(total: Value, uses: Uses) -> list[Value]:
    """The product and what an epilogue could compute from it, in running order."""
    found: list[Value] = []
    waiting, seen = [(uses.position[total], total)], {total}
    while waiting and len(found) < _MAX_VALUES:
        found.append(heapq.heappop(waiting)[1])
        for user in uses.users[found[-1]]:
            fits = (user.op in _OPS and user.dtype.is_float) or only_reshapes(user)
            if fits and user not in seen and user not in uses.covered:
                seen.add(user)
                heapq.heappush(waiting, (uses.position[user], user))
    return found


def _leading_to(last: Value, followers: list[Value]) -> list[Value]:
    wanted = {last}
    for value in reversed(followers):
        if value in wanted:
            wanted.update(value.operands)
    return [value for value in followers if value in wanted]


def _described(bare: Described, group: list[Value]) -> Described:
    product = bare.pattern
    assert isinstance(product, MatrixProduct)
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
                kind, operand = _input(x, product)
                operands.append(operand)
                add(x, EpilogueStep(kind, x.dtype.name))
        add(value, EpilogueStep(value.op.value, value.dtype.name, tuple(numbers[x] for x in value.operands)))
    pattern = replace(product, result_type=group[-1].dtype.name, epilogue=tuple(steps))
    return Described(pattern, tuple(operands), bare.flops, replaces=group[-1], covers=group)


def _input(x: Value, p: MatrixProduct) -> tuple[str, Value]:
    whole = a.reshape(x, (p.batch, p.rows, p.columns))
    if repeats(x, p.columns, p.batch * p.rows):
        return "column", source(a.at(whole, 0, 0, slice(None)))
    if repeats(x, 1, p.columns) and repeats(x, p.rows * p.columns, p.batch):
        return "row", source(a.at(whole, 0, slice(None), 0))
    return "element", source(x)
