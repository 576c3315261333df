"""Chooses between LAPACK and Tenon's own QR, `eigh` and SVD, and how many matrices fill the lanes.

Costs are rough nanoseconds on one core. LAPACK works through a batch on one thread.
"""

from __future__ import annotations

import math

from jax_tenon.compiler.targets.cpu.linalg_routines import has_householder, householder_cycles
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.transforms.decompose.linalg.batched import Factorisation
from jax_tenon.compiler.transforms.decompose.linalg.lanes import Parts

_MAX_ORDER = 32  # past it, LAPACK's blocked and divide-and-conquer algorithms take over
_MIN_LANES = 8  # layout assignment moves a shorter axis away from the innermost place
_CALL = 500  # in a loop, which the call also keeps from being one function
_FORK = 4000  # to share tasks out, and for their data to follow
_MIN_SAVING = 10_000  # outside a loop, to be worth the time to compile
_MAX_TIME_LEFT = 0.8
_CYCLES_PER_NANOSECOND = 3.5


def choose_parts(problem: Factorisation, target: CpuTarget) -> Parts | None:
    """The fastest way through the batch, or None if that is a call."""
    if min(problem.rows, problem.columns) > _MAX_ORDER:
        return None
    whole = problem._replace(batch=problem.batch * problem.shards)
    full = max(_MIN_LANES, target.lanes(problem.dtype.real))
    costs: dict[Parts, float] = {}
    for lanes in (min(n, whole.batch) for n in (1, _MIN_LANES, full, 2 * full)):
        is_displaced = 1 < lanes < _MIN_LANES <= max(problem.rows, problem.columns)
        if not is_displaced and _part_bytes(problem, lanes) <= target.l2_bytes // 2:
            each, count = _part_cost(problem, lanes, target), math.ceil(whole.batch / lanes)
            costs[Parts(lanes, False)] = each * count
            costs[Parts(lanes, True)] = each * math.ceil(count / target.threads) + _FORK
    allowed = _MAX_TIME_LEFT * _call_cost(whole, target) - _MIN_SAVING * (not problem.in_loop)
    best = min((x for x in costs if costs[x] < allowed), key=costs.__getitem__, default=None)
    return best and best._replace(lanes=min(best.lanes, max(problem.batch, _MIN_LANES)))


def _call_cost(problem: Factorisation, target: CpuTarget) -> float:
    """Of the driver's routine if it has one, and otherwise of LAPACK."""
    dtype, rows = problem.dtype, problem.rows
    if problem.routine in ("geqrf", "orgqr") and has_householder(dtype, rows, problem.columns, target):
        each = householder_cycles(rows, *_reflections(problem), dtype, target) / _CYCLES_PER_NANOSECOND
        return min(each * problem.batch, each * math.ceil(problem.batch / target.threads) + _FORK)
    return problem.batch * _lapack_cost(problem) + _CALL * problem.in_loop / _MAX_TIME_LEFT


def _sides(problem: Factorisation) -> tuple[int, int]:
    """The length of the columns that are worked on, and their number. SVD transposes a wide matrix."""
    sides = problem.rows, problem.columns
    return (max(sides), min(sides)) if problem.routine == "gesdd" else sides


def _reflections(problem: Factorisation) -> tuple[int, float]:
    """How many Householder steps there are, and how many columns they reflect in all."""
    height, width = _sides(problem)
    order = min(height, width)
    factors = problem.routine == "geqrf" or (problem.routine == "gesdd" and problem.vectors > 0)
    widths = [width] * factors + [problem.vectors] * (problem.vectors > 0 and problem.routine != "syevd")
    return order * len(widths), sum(order * (n - order / 2) for n in widths)


def _part_bytes(problem: Factorisation, lanes: int) -> int:
    height, width = _sides(problem)
    copies = 2 if problem.routine in ("syevd", "gesdd") else 1  # rotations are not in place
    return lanes * copies * height * (width + problem.vectors) * problem.dtype.size


def _part_cost(problem: Factorisation, lanes: int, target: CpuTarget) -> float:
    (height, width), in_vector = _sides(problem), target.lanes(problem.dtype.real)
    per_vector = (1.0 if _part_bytes(problem, lanes) <= target.l1_bytes else 1.5) * (
        1 + 2 * problem.dtype.is_complex
    )

    def column(*lengths: int) -> float:
        """One rotation or reflection of columns of these lengths."""
        if lanes == 1:
            return 2 + 1.25 * per_vector * sum(math.ceil(n / in_vector) for n in lengths)
        return math.ceil(lanes / in_vector) * (4 + per_vector * sum(lengths))

    # A step waits for its square roots and divisions, however many lanes it has.
    steps, reflected = _reflections(problem)
    cost = 25 * steps + reflected * column(height) + 0.4 * lanes * height * (width + problem.vectors)
    if problem.routine in ("syevd", "gesdd"):
        passes = [height] * (1 + (problem.routine == "syevd")) + [width] * (problem.vectors > 0)
        sweeps = 1 + 1.75 * math.log2(width)
        cost += sweeps * (width - 1 + width % 2) * (25 + width * column(*passes))
    return cost


def _lapack_cost(problem: Factorisation) -> float:
    """For one matrix. At these sizes most of it is calls and scalar code, so the type matters little."""
    (height, width), (steps, reflected) = _sides(problem), _reflections(problem)
    in_vectors = problem.dtype.size / 8
    cost = 50 * steps + in_vectors * height * (0.15 * reflected + 0.6 * (width + problem.vectors))
    if problem.routine == "syevd":
        cost += 300 + 55 * width**2
    elif problem.routine == "gesdd":
        cost += (
            600 + (70 if problem.vectors else 34) * width**2 + 0.5 * in_vectors * (height - width) * width**2
        )
    return cost * (1.3 if problem.dtype.is_complex else 1)
