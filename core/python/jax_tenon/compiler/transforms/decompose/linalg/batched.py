"""Replaces LAPACK's QR, `eigh` and SVD by routines that run across the lanes, where the target wants that.

It is a pass and not a rule, because the choice depends on what uses a call, and on whether it is in a loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeAlias

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.builder import Builder, Rules
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Call, Op
from jax_tenon.compiler.graph.rewrite import Copies, copy_values, remake
from jax_tenon.compiler.graph.types import DType
from jax_tenon.compiler.transforms.decompose.linalg.calls import (
    Routine,
    gesdd_results,
    letter,
    replace_call,
    routine_name,
)
from jax_tenon.compiler.transforms.decompose.linalg.jacobi import eigh_in_lanes, svd_in_lanes
from jax_tenon.compiler.transforms.decompose.linalg.lanes import LaneRoutine, Parts, across_lanes
from jax_tenon.compiler.transforms.decompose.linalg.matrices import transposed
from jax_tenon.compiler.transforms.decompose.linalg.qr import q_in_lanes, qr_in_lanes
from jax_tenon.support.structs import NamedTuple

_SYNONYMS = {"ungqr": "orgqr", "heevd": "syevd", "gesvd": "gesdd"}


class Factorisation(NamedTuple):
    routine: str  # "geqrf", "orgqr", "syevd" or "gesdd"
    dtype: DType
    batch: int
    rows: int
    columns: int
    vectors: int  # the columns of Q, the eigenvectors or the longer singular vectors that are wanted
    in_loop: bool
    shards: int = 1  # of the whole batch, which chooses the routine since the vectors' signs depend on it


ChooseParts: TypeAlias = Callable[[Factorisation], Parts | None]  # None leaves it to LAPACK


def vectorise_lapack_calls(graph: Graph, rules: Rules, choose_parts: ChooseParts) -> Graph:
    """custom_call(lapack geqrf, orgqr, syevd, gesdd)  ->  a loop over parts of the batch"""
    # Like calls are treated alike, in or out of a loop. Otherwise eigenvectors that a gradient computes
    # again could have other signs than the first time.
    bodies = (region for loop in graph.find(Op.WHILE) for region in loop.regions)
    looped = {_signature(x) for body in bodies for x in body.find(Op.CUSTOM_CALL) if _routine(x)}

    def expanded(graph: Graph) -> Graph:
        if not any(map(_routine, graph.find(Op.CUSTOM_CALL))):
            return graph
        with Builder(rules) as builder:
            copies: Copies = {p: builder.parameter(p) for p in graph.parameters}
            expander = _Expander(graph, copies)
            for value in graph.values:
                builder.origin = value.origin
                if value.op in (Op.WHILE, Op.CASE):
                    regions = tuple(map(expanded, value.regions))
                    copies[value] = remake(value, [copies[x] for x in value.operands], regions)
                elif _routine(value) and value not in copies:
                    problem = expander.describe(value, _signature(value) in looped)
                    if parts := choose_parts(problem):
                        expander.expand(value, problem, parts)
                if value not in copies:
                    copy_values([value], copies)
            return builder.finish(copies[x] for x in graph.results)

    return expanded(graph)


def _routine(value: Value) -> str | None:
    """The name of a call that can be replaced: one on column-major matrices that are not empty."""
    name = routine_name(value.call) if value.op is Op.CUSTOM_CALL else ""
    name = _SYNONYMS.get(name, name)
    return name if name in ("geqrf", *_SYNONYMS.values()) and all(x.size for x in value.operands) else None


def _signature(value: Value) -> Hashable:
    return value.call.target, value.call.operand_types


class _Expander:
    def __init__(self, graph: Graph, copies: Copies) -> None:
        self._copies, self._users, self._returned = copies, graph.users(), set(graph.results)

    def describe(self, value: Value, in_loop: bool) -> Factorisation:
        call, routine = value.call, _routine(value)
        assert routine is not None
        dtype, (*batch, rows, columns) = call.operand_types[0]
        if routine == "geqrf":
            orgqr = self._orgqr_of(value)
            vectors = 0 if orgqr is None else orgqr.call.result_types[0].shape[-1]
        elif routine == "gesdd":
            mode, is_read = letter(call, "mode"), any(self._result(value, i) is not None for i in (2, 3))
            vectors = 0 if mode == "N" or not is_read else (max if mode == "A" else min)(rows, columns)
        else:
            vectors = 0 if self._result(value, 0) is None else columns
        shards = call.shards if vectors and routine in ("syevd", "gesdd") else 1
        return Factorisation(routine, dtype, math.prod(batch), rows, columns, vectors, in_loop, shards)

    def expand(self, value: Value, problem: Factorisation, parts: Parts) -> None:
        is_short = problem.shards > 1 and problem.batch < parts.lanes
        mapped = partial(_across_padded_lanes if is_short else across_lanes, parts=parts)
        wanted = problem.vectors > 0

        def geqrf(_: Call, a: Value) -> Sequence[Value]:
            """Forms Q too, while the reflectors are in cache. Then often only R's rows need be stored."""
            orgqr = self._orgqr_of(value)
            views = self._views_of(self._result(value, 0), orgqr)
            height = problem.rows if views is None else max(map(_rows_read, views), default=1)

            def factorise(a: Value) -> list[Value]:
                packed, taus = qr_in_lanes(a, by_columns=True)
                q = q_in_lanes(packed, taus, problem.vectors, by_columns=True) if wanted else []
                return [xp.along(packed, 1, slice(height)), taus, *q]

            top, taus, *q = mapped(factorise, a)
            if orgqr is not None:
                self._copies[orgqr] = [xp.transpose(q[0], orgqr.call.result_orders[0])]
            self._copies.update({x: xp.view(transposed(top), x.shape, x.window) for x in views or ()})
            return xp.pad_along(top, 0, -2, 0, problem.rows - height), taus

        def orgqr(_: Call, packed: Value, taus: Value) -> Sequence[Value]:
            return mapped(partial(q_in_lanes, width=problem.columns, by_columns=True), packed, taus)

        def syevd(call: Call, a: Value) -> Sequence[Value]:
            lower = letter(call, "uplo") == "L"
            values, failed, *vectors = mapped(partial(eigh_in_lanes, lower=lower, with_vectors=wanted), a)
            return *(vectors or [a]), values, failed

        def gesdd(call: Call, a: Value) -> Sequence[Value]:
            routine = partial(
                svd_in_lanes, full=letter(call, "mode") == "A", with_vectors=wanted, by_columns=True
            )
            return gesdd_results(call, a, *mapped(routine, a))

        routines: dict[str, Routine] = {"geqrf": geqrf, "orgqr": orgqr, "syevd": syevd, "gesdd": gesdd}
        operands = tuple(self._copies[x] for x in value.operands)
        copy = Value(value.op, operands, *value.type, value.call, types=value.types)
        self._copies[value] = replace_call(copy, routines[problem.routine])

    def _result(self, call: Value, position: int) -> Value | None:
        """None if nothing reads it."""
        return next((x for x in self._users[call] if x.position == position), None)

    def _orgqr_of(self, geqrf: Value) -> Value | None:
        packed, taus = self._result(geqrf, 0), self._result(geqrf, 1)
        if packed is None or taus is None:
            return None
        calls = (x for x in self._users[taus] if _routine(x) == "orgqr" and x.operands[1] is taus)
        return next((x for x in calls if _has_first_columns_of(x.operands[0], packed)), None)

    def _views_of(self, packed: Value | None, orgqr: Value | None) -> list[Value] | None:
        """What reads the packed factors other than for the orgqr, or None if not all of that is views."""
        if packed is None:
            return []
        readers = [
            x
            for x in self._users[packed]
            if x is not orgqr and (x in self._returned or set(self._users[x]) != {orgqr})
        ]
        return None if packed in self._returned or any(x.op is not Op.VIEW for x in readers) else readers


def _across_padded_lanes(routine: LaneRoutine, *operands: Value, parts: Parts) -> list[Value]:
    """For a shard too small to fill the lanes. In fewer, it would round otherwise than its whole batch."""
    (a,) = operands
    batch, flat = a.shape[:-2], xp.flatten(a, 0, a.rank - 2)
    results = across_lanes(routine, xp.pad_along(flat, 0, 0, 0, parts.lanes - flat.shape[0]))
    return [xp.reshape(xp.along(x, 0, slice(flat.shape[0])), (*batch, *x.shape[1:])) for x in results]


def _rows_read(view: Value) -> int:
    """How many of the first rows of a column-major matrix it needs."""
    reach = (max(0, step * (view.shape[d] - 1)) for d, step in view.window.terms[-1])
    return 1 + view.window.offsets[-1] + sum(reach)


def _has_first_columns_of(x: Value, packed: Value) -> bool:
    """Both are column-major."""
    if x.op is not Op.VIEW or x.operands[0] is not packed:
        return x is packed
    if x.shape[:-2] != packed.shape[:-2] or x.shape[-1] != packed.shape[-1] or any(x.window.offsets):
        return False
    return all(
        terms == ((d, 1),) or (x.shape[d] == 1 and not terms) for d, terms in enumerate(x.window.terms)
    )
