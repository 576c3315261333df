"""Turns the origins of operations into names and quoted lines."""

from __future__ import annotations

import linecache
import os
import re
from typing import NamedTuple

from jax_tenon.compiler.graph.ir import Origin

_LONGEST_QUOTE = 200


class UserOp(NamedTuple):
    name: str
    place: str  # file:line
    text: str

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2] or self.name


def without_program(name: str) -> str:
    """JAX starts every operation's name with its program's."""
    return re.sub(r"^jit\([^/]*\)/(?=.)", "", name)


class Sources:
    """Quotes Python files for a script. An MLIR file could name any file, so only its own text is quoted."""

    def __init__(self, mlir_name: str | None = None, mlir_text: str = "") -> None:
        self._mlir_name, self._mlir_lines = mlir_name, mlir_text.split("\n")
        self._known: dict[Origin, UserOp] = {}

    def describe(self, origin: Origin) -> UserOp:
        if origin not in self._known:
            self._known[origin] = self._describe(without_program(origin.name), origin.line)
        return self._known[origin]

    def _describe(self, name: str, place: str) -> UserOp:
        file, _, digits = place.rpartition(":")
        number, text = int(digits or 0), ""
        if self._mlir_name is None:
            if file.endswith(".py") and os.path.isfile(file):
                text = linecache.getline(file, number)
        elif place and file in ("", "-"):  # MLIR's names for text that was parsed from memory
            place, text = f"{self._mlir_name}:{number}", "".join(self._mlir_lines[number - 1 : number])
            if not name and (op := re.search(r"\b(?:stablehlo|chlo|mhlo)\.(\w+)", text)):
                name = op[1]
        return UserOp(name, place, text.strip()[:_LONGEST_QUOTE])
