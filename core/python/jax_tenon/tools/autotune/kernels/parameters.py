"""Turns a candidate into a function of arrays: the user's kernel with its parameters, or a rewrite."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate, Setting
from jax_tenon.choices.records import digest
from jax_tenon.tools.autotune.kernels.functions import name_of
from jax_tenon.tools.autotune.kernels.pickling import remember_source

SOURCE = "source"  # in a candidate, the text of a module that defines `kernel`


@dataclass(frozen=True)
class Parameters:
    space: dict[str, list[Setting]]
    defaults: dict[str, Setting]
    allows_source: bool

    @classmethod
    def of(cls, kernel: Callable[..., Any], space: Any, allows_source: bool) -> Parameters:
        """A parameter starts at the kernel's own default, or else at its first option."""
        if not isinstance(space, Mapping):
            raise TenonError(f"The space must map parameters to lists of options, unlike {space!r}.")
        declared = _signature(kernel).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in declared.values())
        options, defaults = {}, {}
        for name, values in space.items():
            if name == SOURCE:
                raise TenonError(f"The name {SOURCE!r} is kept for rewrites. Rename that parameter.")
            if not isinstance(name, str) or not (takes_any or name in declared):
                raise TenonError(f"The space has {name!r}, but {name_of(kernel)} has no such parameter.")
            options[name] = _options(name, values)
            default = declared[name].default if name in declared else inspect.Parameter.empty
            defaults[name] = default if isinstance(default, Setting) else options[name][0]
        return cls(options, defaults, allows_source)

    def objection(self, candidate: Candidate) -> str | None:
        """Why a candidate is refused, if it is. Records may be imported, so each must fit this call."""
        for name, value in candidate.items():
            if name == SOURCE:
                if not self.allows_source or not isinstance(value, str):
                    return "it is source, which runs only with run_generated_code=True"
            elif name not in self.space:
                return f"the space has no parameter {name!r}"
            elif repr(value) not in map(repr, [*self.space[name], self.defaults[name]]):
                return f"the space has no {value!r} for {name}"
        return None

    def values(self, candidate: Candidate) -> dict[str, Setting]:
        """The candidate's settings over the kernel's defaults. A rewrite keeps its own defaults instead."""
        named = {name: value for name, value in candidate.items() if name != SOURCE}
        return named if SOURCE in candidate else self.defaults | named

    def bind(self, kernel: Callable[..., Any], candidate: Candidate) -> Callable[..., Any]:
        """The function for a candidate. This is the only place where a rewrite's source is executed."""
        if objection := self.objection(candidate):
            raise TenonError(objection)
        if SOURCE in candidate:
            kernel = _load(str(candidate[SOURCE]))
        return functools.partial(kernel, **self.values(candidate))


def takes_results(function: Callable[..., Any], inputs: int) -> bool:
    """Whether it is a Triton launcher, which is given its results to fill after its inputs."""
    declared = _signature(function).parameters.values()
    needed = [x for x in declared if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if unset := [x.name for x in needed if x.kind is x.KEYWORD_ONLY]:
        raise TenonError(
            f"{name_of(function)} needs {unset[0]}, which has no default and is not in the space."
        )
    return len(needed) > inputs


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise TenonError(f"The parameters of {name_of(function)} cannot be read: {error}.") from None


def _options(name: str, values: Any) -> list[Setting]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | set | frozenset)
    options = [x.item() if isinstance(x, np.generic) else x for x in values] if is_list else []
    if not options:
        raise TenonError(f"The options for {name} must be a list of one or more, not {values!r}.")
    for option in options:
        if not isinstance(option, Setting) or (isinstance(option, float) and math.isnan(option)):
            raise TenonError(
                f"An option is a number, a string, a boolean or None, but {name} has {option!r}. "
                "Give each part of a tuple its own name, and look other objects up by a string."
            )
    return options


def _load(source: str) -> Callable[..., Any]:
    module = ModuleType(f"rewrite_{digest(source)[:12]}")
    file = f"<{module.__name__}>"
    remember_source(file, source.splitlines(keepends=True))
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    kernel: Callable[..., Any] | None = vars(module).get("kernel")
    if not callable(kernel):
        raise TenonError("it defines no function called `kernel`")
    return kernel
