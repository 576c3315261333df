"""Runs a backend's own compiler."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jax_tenon.api.errors import TenonError

_SOURCE, _OBJECT = "{source}", "{object}"
_SHOWN_CHARACTERS = 4000


class CompilerCommand:
    """A program and its arguments, as a function from source text to an object.

    `{source}` and `{object}` stand for two files in a temporary folder. Either may be followed by a
    suffix, as in `{source}.c`. No shell is involved.
    """

    def __init__(self, *arguments: str | os.PathLike[str]) -> None:
        self._arguments = [os.fspath(argument) for argument in arguments]
        self._source, self._object = self._file(_SOURCE), self._file(_OBJECT)

    def __call__(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tenon-") as folder:

            def placed(text: str) -> str:
                return text.replace(_SOURCE, f"{folder}/kernels").replace(_OBJECT, f"{folder}/object")

            Path(placed(self._source)).write_text(source, encoding="utf-8")
            command, made = list(map(placed, self._arguments)), Path(placed(self._object))
            output = _run(command, "Set TENON_DUMP_DIR to keep the source of generated kernels.")
            if not made.is_file() or not (code := made.read_bytes()):
                raise _failure(command, f"wrote nothing to {self._object}", output)
            return code

    def version(self) -> str:
        """The command, and what the program prints for `--version`. It suits `Backend.cache_key`."""
        return f"{shlex.join(self._arguments)}\n{_run([self._arguments[0], '--version'])}"

    def _file(self, mark: str) -> str:
        for argument in self._arguments[1:]:
            if mark in argument:
                return argument[argument.index(mark) :]
        raise TenonError(f"the compiler's arguments must name {mark}: {shlex.join(self._arguments)}")


def _run(command: Sequence[str], advice: str = "") -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    except OSError as error:
        raise TenonError(f"cannot run the backend's compiler, {command[0]}: {error.strerror}") from None
    output, status = done.stdout.decode(errors="replace"), done.returncode
    if status < 0:
        raise _failure(
            command, f"was ended by signal {-status} ({signal.strsignal(-status)})", output, advice
        )
    if status:
        raise _failure(command, f"failed with status {status}", output, advice)
    return output


def _failure(command: Sequence[str], what: str, output: str, advice: str = "") -> TenonError:
    if (extra := len(output) - _SHOWN_CHARACTERS) > 0:
        half = _SHOWN_CHARACTERS // 2
        output = f"{output[:half]}\n[{extra} more characters]\n{output[-half:]}"
    lines = [f"the backend's compiler {what}: {shlex.join(command)}", output.rstrip(), advice]
    return TenonError("\n".join(filter(None, lines)))
