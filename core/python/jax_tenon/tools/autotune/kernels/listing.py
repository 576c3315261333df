"""The text of a function and of all the user's code and values that it reaches.

It is the key of a record, so it is the same in every process. It is also what a language model reads.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import re
import textwrap
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_tenon.tools.autotune.kernels.functions import (
    closure_of,
    globals_of,
    is_installed,
    is_jitted,
    is_triton,
    nested_code,
)


def listing(function: Any, name: str) -> str:
    writer = _Writer()
    last = f"{name} = {writer.text(function)}"
    return "\n".join([*writer.parts, last])


class _Writer:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self._seen: dict[int, object] = {}  # holds them, so that no id is used again

    def text(self, value: Any) -> str:
        if is_triton(value) or is_jitted(value):
            return self.text(value.fn if is_triton(value) else value.__wrapped__)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, np.ndarray | jax.Array):
            return _array(value)
        if isinstance(value, set | frozenset):
            return f"{{{', '.join(sorted(map(self.text, value)))}}}"
        if value is os.environ:  # it holds secrets, and differs from run to run
            return "os.environ"
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._class(value)
        if id(value) in self._seen:
            return "..."
        self._seen[id(value)] = value
        text = self._compound(value)
        del self._seen[id(value)]
        return text

    def _compound(self, value: Any) -> str:
        if isinstance(value, functools.partial):
            return (
                f"partial({self.text(value.func)}, *{self.text(value.args)}, **{self.text(value.keywords)})"
            )
        if isinstance(value, MethodType):
            return f"partial({self.text(value.__func__)}, {self.text(value.__self__)})"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{self.text(k)}: {self.text(v)}' for k, v in value.items())}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        if not is_installed(type(value).__module__) and hasattr(value, "__dict__"):
            return f"{self._class(type(value))}({self.text(vars(value))})"
        if isinstance(value, property | functools.cached_property):
            return self.text(value.fget if isinstance(value, property) else value.func)
        # Such as `jax.custom_vjp` and `triton.heuristics`.
        inner = getattr(value, "__wrapped__", None) or getattr(value, "fn", None) if callable(value) else None
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value)) + (f"({self.text(inner)})" if inner else "")

    def _class(self, kind: type) -> str:
        name = f"{kind.__module__}.{kind.__qualname__}"
        if not is_installed(kind.__module__) and self._is_new(kind):
            members = {
                word: x
                for word, x in vars(kind).items()
                if not word.startswith(("__", "_abc_")) or isinstance(x, FunctionType)
            }
            # Hashed, since a class of settings may hold secrets that the kernel never reads.
            content = _hash(self.text([kind.__bases__, members]).encode())
            self.parts.append(f"# class {name}, hash {content}")
        return name

    def _function(self, function: FunctionType) -> str:
        name = function.__name__
        if is_installed(function.__globals__.get("__name__")):
            # What `jax.vmap` and its like give holds the user's function.
            inner = [self.text(x) for x in closure_of(function).values()] if self._is_new(function) else []
            self.parts += [f"# {name} wraps {', '.join(inner)}"] * bool(inner)
            return f"{function.__module__}.{name}"
        if self._is_new(function):
            defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
            for known_as, value in (globals_of(function) | closure_of(function)).items():
                self._bind(known_as, value, function.__code__)
            self.parts.append(_source(function))
            self.parts += [f"# The defaults of {name} are {self.text(defaults)}"] * bool(defaults)
        return name

    def _bind(self, name: str, value: Any, user: CodeType) -> None:
        if not isinstance(value, ModuleType):
            text = self.text(value)
            self.parts += [f"{name} = {text}"] * (text != name)
            return
        line = f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
        self.parts += [line] * (line not in self.parts)
        if not is_installed(value.__name__) and name.count(".") < 4:
            used = {word for code in nested_code(user) for word in code.co_names}
            for word in sorted(used & vars(value).keys()):
                self._bind(f"{name}.{word}", vars(value)[word], user)

    def _is_new(self, definition: FunctionType | type) -> bool:
        is_new = id(definition) not in self._seen
        self._seen[id(definition)] = definition
        return is_new


def _source(function: FunctionType) -> str:
    """The file may have changed since, and lambdas may share a line, so the code itself is hashed too."""
    facts = [
        (code.co_code, code.co_names, [_constant(x) for x in code.co_consts if not isinstance(x, CodeType)])
        for code in nested_code(function.__code__)
    ]
    try:
        text = textwrap.dedent(inspect.getsource(function.__code__))
    except (OSError, SyntaxError):
        text = f"# The source of {function.__name__} is not at hand.\n"
    return f"{text}# code {_hash(repr(facts).encode())}"


def _constant(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _array(value: Any) -> str:
    is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    content = np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
    return f"array({value.dtype}{list(value.shape)}, hash {_hash(content)})"


def _hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()
