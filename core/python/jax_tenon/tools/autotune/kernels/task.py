"""A user's kernel as the subject of a search."""

from __future__ import annotations

import functools
import importlib.util
import pickle
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate
from jax_tenon.choices.trial import Space, key_of
from jax_tenon.support.worker import describe_error
from jax_tenon.tools.autotune.agreement import disagreement, precision, scale_of
from jax_tenon.tools.autotune.kernels import triton_compiled
from jax_tenon.tools.autotune.kernels.inputs import Arrays, canonical, fresh_like, on_host, signature
from jax_tenon.tools.autotune.kernels.jitted import Jitted, Traced, on_device
from jax_tenon.tools.autotune.kernels.parameters import SOURCE, Parameters, takes_results
from jax_tenon.tools.autotune.kernels.place import Place
from jax_tenon.tools.autotune.kernels.runner import Runner
from jax_tenon.tools.autotune.kernels.triton_interpreted import Interpreted
from jax_tenon.tools.autotune.kernels.triton_launches import launches_of
from jax_tenon.tools.autotune.subject import Contender, Subject

_TRITONS_INTERPRETER = "Triton's interpreter"
_MAX_TRACES = 30


@dataclass
class Task(Subject):
    functions: bytes  # the kernel, the reference, and the maker of inputs or None
    examples: Arrays
    parameters: Parameters
    tolerance: float | None
    place: Place

    def expected(self) -> Sequence[NDArray[Any]]:
        """For the examples. A contender gives results for the fresh inputs too, which `fault` knows of."""
        jax.config.update("jax_default_device", self.place.open())
        if self._is_launcher and self.place.interpreter is None:
            triton_compiled.amd_device(self.place)
        return self._cases[-1][1]

    def build(self, candidate: Candidate) -> Contender:
        function = self.parameters.bind(self._functions[0], candidate)
        if takes_results(function, len(self.examples)):
            runner = self._with_triton(function)
        else:
            traced = Traced(function, self.examples)
            self._check_interpreter(traced.interpreter)
            if traced.calls_host and SOURCE in candidate:
                raise TenonError("it calls back to the host")
            runner = Jitted(traced, self.examples)
        defaults = {} if SOURCE in candidate else self.parameters.defaults
        return _Entry(runner, [inputs for inputs, _ in self._cases], defaults, candidate)

    def fault(self, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
        assert isinstance(actual, _Results)
        fresh, examples = (
            harm or self._disagreement(found, wanted)
            for (found, harm), (_, wanted) in zip(actual.runs, self._cases, strict=True)
        )
        return examples or (fresh and f"it is right on the example inputs, but on fresh ones {fresh}")

    def _disagreement(self, found: Arrays, wanted: Arrays) -> str | None:
        if self.tolerance is not None and signature(found) == signature(wanted):
            found = [_forgiven(x, y, self.tolerance) for x, y in zip(found, wanted, strict=True)]
        return disagreement(found, wanted)

    def _with_triton(self, launcher: Callable[..., Any]) -> Runner:
        interpreter, results = _triton_interpreter(), self._cases[-1][1]
        self._check_interpreter(interpreter)
        launches = launches_of(launcher, [*self.examples, *results])
        if interpreter is not None:
            return Interpreted(launches, self.examples, results)
        return triton_compiled.Compiled(launches, self.examples, results, self.place)

    def _check_interpreter(self, interpreter: str | None) -> None:
        if interpreter is not None and self.place.interpreter is None:
            raise TenonError(f"it runs in {interpreter}, whose times are not the device's")

    @property
    def _is_launcher(self) -> bool:
        return takes_results(self.parameters.bind(self._functions[0], {}), len(self.examples))

    @functools.cached_property
    def _functions(self) -> Any:
        return pickle.loads(self.functions)

    @functools.cached_property
    def _cases(self) -> list[tuple[Arrays, Arrays]]:
        """The fresh inputs have no seed that a rewrite could know, and differ in every process."""
        generator, make = np.random.default_rng(), self._functions[2]
        fresh = on_host(make(generator)) if make else [fresh_like(x, generator) for x in self.examples]
        if signature(fresh) != signature(self.examples):
            raise TenonError("The function that makes inputs must always give the same shapes and types.")
        cases = [(inputs, self._refer(inputs)) for inputs in (fresh, self.examples)]
        if not any(np.isfinite(x).any() for x in cases[-1][1]):
            raise TenonError("The reference gives no finite number, so nothing could be checked.")
        return cases

    def _refer(self, inputs: Arrays) -> Arrays:
        try:
            results = list(map(canonical, jax.tree.leaves(self._functions[1](*on_device(inputs)))))
        except Exception as error:
            which = "the example inputs" if inputs is self.examples else "inputs like the examples"
            raise TenonError(f"The reference fails on {which}: {describe_error(error)}") from None
        if not results or any(x.dtype.kind in "OSU" for x in results):
            raise TenonError("The reference must return an array, or a tuple of them.")
        return results


class _Results(list[NDArray[Any]]):
    def __init__(self, runs: list[tuple[Arrays, str | None]]) -> None:
        super().__init__(runs[-1][0])
        self.runs = runs


class _Entry(Contender):
    def __init__(
        self, runner: Runner, cases: list[Arrays], defaults: Candidate, candidate: Candidate
    ) -> None:
        self._runner, self._cases, self._defaults = runner, cases, defaults
        self.code = key_of({**defaults, **candidate})

    def results(self) -> Sequence[NDArray[Any]]:
        return _Results([self._runner.run(inputs) for inputs in self._cases])

    def time(self, runs: int) -> float:
        return self._runner.time(runs)

    def choices(self) -> tuple[Space, Candidate]:
        return {}, self._defaults

    def close(self) -> None:
        self._runner.close()


def interpreter_of(kernel: Callable[..., Any], parameters: Parameters, inputs: Arrays) -> str | None:
    """The interpreter, if any, that runs the kernel at its defaults or at the first traceable parameters."""
    if takes_results(parameters.bind(kernel, {}), len(inputs)):
        return _triton_interpreter()
    generator = random.Random(0)
    candidate: Candidate = {}
    for _ in range(_MAX_TRACES):
        try:
            return Traced(parameters.bind(kernel, candidate), inputs).interpreter
        except Exception:  # the search will report it
            candidate = {name: generator.choice(options) for name, options in parameters.space.items()}
    return None


def _triton_interpreter() -> str | None:
    if importlib.util.find_spec("triton") is None:
        raise TenonError(
            "The kernel takes more arrays than the inputs, as a Triton launcher does, but Triton is not "
            "installed. A Pallas kernel takes only the inputs, and returns its results."
        )
    import triton

    if not hasattr(triton, "knobs"):
        raise TenonError(f"Triton {triton.__version__} is too old to tune a kernel. It needs 3.9.")
    return _TRITONS_INTERPRETER if triton.knobs.runtime.interpret else None


def _forgiven(found: NDArray[Any], wanted: NDArray[Any], tolerance: float) -> NDArray[Any]:
    """The result, with each element that is within the tolerance replaced by the expected one."""
    if precision(wanted.dtype) is None:
        return found
    wide = wanted.astype(np.complex128 if wanted.dtype.kind == "c" else np.float64)
    with np.errstate(all="ignore"):
        room = tolerance * scale_of(wide)
        return np.where(np.abs(found.astype(wide.dtype) - wide) <= room, wanted, found)
