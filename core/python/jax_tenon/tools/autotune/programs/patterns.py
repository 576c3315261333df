"""A pattern's part of the graph, compiled in isolation by whichever library the choices name."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.errors import TenonError
from jax_tenon.api.kernel_library import Attention, GroupedProduct, MatrixProduct
from jax_tenon.choices.options import Candidate, Chooser, Tuning, tuned_by
from jax_tenon.compiler import compilation as compiler
from jax_tenon.compiler.frontend.module import Source
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BF16, F16
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.compiler.transforms.library_calls.sites import PatternSite
from jax_tenon.executable.program import Program, Spread
from jax_tenon.tools.autotune.agreement import disagreement, precision
from jax_tenon.tools.autotune.programs.excerpt import Excerpt, Operand
from jax_tenon.tools.autotune.programs.synthetic_inputs import Use, synthetic_array

_MEAN_SQUARE = 0.375  # of the first kind of synthetic floats
_ROUNDINGS = 2
_MIN_ROW = 16


@dataclass
class _Trying(Tuning):
    """The kernels behind the pattern keep their own winners."""

    tried: Chooser | None = None

    def chooser(self, kernel: str, builder: object) -> Chooser | None:
        is_tried = self.tried is not None and kernel == self.tried.kernel
        return self.tried if is_tried else super().chooser(kernel, builder)


class PatternExcerpt(Excerpt):
    def __init__(self, site: PatternSite, winners: Mapping[str, Candidate]) -> None:
        self._site, self._winners, self._graph = site, winners, site.graph()

    def operands(self, kind: int) -> list[Operand]:
        result = self._site.result
        inputs = (
            Operand(self._contents(x, kind, seed), is_argument=x.op is Op.PARAMETER)
            for seed, x in enumerate(self._site.inputs)
        )
        return [
            *inputs,
            Operand(synthetic_array(result.dtype, result.size, None, kind, 1 << 16), is_result=True),
        ]

    def _contents(self, x: Value, kind: int, seed: int) -> NDArray[Any]:
        pattern = self._site.pattern
        if x.dtype.name == "float8_e8m0fnu":  # scales, which have neither a sign nor a zero
            return np.asarray(2.0 ** np.random.default_rng(seed).integers(-2, 2, x.size), x.dtype.numpy)
        is_bounds = isinstance(pattern, GroupedProduct) and x is self._site.bounds
        use = Use(self._site.value.shape[0], is_sorted=True) if is_bounds else None
        contents = synthetic_array(x.dtype, x.size, use, kind, seed)
        if isinstance(pattern, Attention) and x.dtype.is_float:
            # Scores spread by about 1: less would hide a wrong key, and more would magnify their rounding.
            spread = _MEAN_SQUARE * pattern.scale * math.sqrt(pattern.width)
            factor = 2.0 ** math.floor(-math.log2(spread) / 2)
            return np.asarray(contents.astype(np.float32) * factor, contents.dtype)
        return contents

    def program(self, generator: CodeGenerator, chooser: Chooser) -> tuple[Program, list[int]]:
        memories, decisions = ("device",) * len(self._graph.parameters), compiler.Decisions()
        source = Source("excerpt", self._graph, {}, memories, ("device",), Spread(1, 1))
        with tuned_by(_Trying(self._winners, tried=chooser)):
            program = compiler.build_program(source, generator, decisions)
        if not chooser.choices.space:
            raise TenonError("apart from its program it is another pattern")
        for offer in decisions.offers:
            if offer.temporary:
                raise TenonError("; ".join(verdict.reason for verdict in offer.verdicts))
        return program, [x.slot for x in program.parameters] + [program.outputs[0].slot]

    def code(self, program: Program) -> Hashable:
        """A library may give one symbol to all its variants."""
        return super().code(program), hashlib.blake2b(b"".join(program.objects)).digest()

    def fault(self, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
        """Libraries round inner values differently, such as attention's weights, and sums carry that on.

        The slack follows each row's own size, since causal attention's late rows are far below its first.
        """
        pattern, shape = self._site.pattern, self._site.result.shape
        rounds_inside = isinstance(pattern, Attention) or (
            isinstance(pattern, MatrixProduct) and pattern.epilogue
        )
        inner = (x for x in self._graph.values if x is not self._graph.results[0])
        halves = {x.dtype for x in inner if x.dtype in (BF16, F16)}
        if not rounds_inside or not halves:
            return disagreement(actual, expected)
        (found,), (wanted,) = actual, expected
        width = shape[-1] if shape and shape[-1] >= _MIN_ROW else wanted.size
        rows = np.nan_to_num(wanted.astype(np.float64), posinf=0, neginf=0).reshape(-1, width)
        sizes = np.abs(rows) + np.sqrt(np.mean(rows**2, axis=1, keepdims=True))
        slack = _ROUNDINGS * max(precision(dtype.numpy) or 0 for dtype in halves) * sizes.ravel()
        with np.errstate(invalid="ignore"):
            is_near = np.abs(found.astype(np.float64) - wanted.astype(np.float64)) <= slack
        return disagreement([np.where(is_near, wanted, found)], expected)
