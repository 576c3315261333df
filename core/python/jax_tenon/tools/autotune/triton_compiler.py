"""Drives Triton's compiler with no device and no PyTorch."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from jax_tenon.api.errors import TenonError

_POINTEES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"} | {
    f"{name}{bits}": f"{name[0]}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)
}


class TritonCompiler:
    """Use it in a `Worker`, since it changes the environment. Import Triton and kernels inside its `with`.

    Triton's settings would change the code behind the back of the cache, so they are removed, along with
    those that start with one of `ignored_settings`.
    """

    def __init__(self, ignored_settings: tuple[str, ...] = ()) -> None:
        self._ignored = ("TRITON_", *ignored_settings)

    def __enter__(self) -> Self:
        for name in [name for name in os.environ if name.startswith(self._ignored)]:
            del os.environ[name]
        self._cache = tempfile.TemporaryDirectory()
        os.environ.update(TRITON_CACHE_DIR=self._cache.name, TRITON_DISABLE_LINE_INFO="1")
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._cache.cleanup()
        # Only after a failure, because the one that was installed last often works.
        if isinstance(error, Exception) and len(wheels := _wheels_of_triton()) > 1:
            raise TenonError(
                f"{' and '.join(wheels)} are installed over each other, and cannot share the package "
                f"`triton`. Run `pip uninstall {' '.join(wheels)}`, and install only one again. "
                f"Triton failed with {type(error).__name__}: {error}"
            ) from None

    def compile(
        self,
        kernel: Any,
        *,
        pointers: tuple[str, ...],
        constants: Mapping[str, object],
        alignment: int,
        target: tuple[str, object, int],
        options: Mapping[str, object],
    ) -> Any:
        """Triton's `CompiledKernel` for a `triton.jit` function.

        The first parameters point to the NumPy types in `pointers`, at multiples of `alignment` bytes. The
        others are found by name in `constants`. `target` is the backend, architecture and warp size.
        """
        import triton
        from triton.backends.compiler import GPUTarget

        if unknown := [type for type in pointers if type not in _POINTEES]:
            raise TenonError(f"Triton is given no pointers to {unknown[0]}. Pass its bits as integers.")
        signature = {
            name: f"*{_POINTEES[type]}" for name, type in zip(kernel.arg_names, pointers, strict=False)
        }
        values = {name: constants[name] for name in kernel.arg_names[len(pointers) :]}
        source = triton.compiler.ASTSource(
            kernel,
            signature | dict.fromkeys(values, "constexpr"),
            values,
            {(position,): [["tt.divisibility", alignment]] for position in range(len(pointers))},
        )
        return triton.compile(source, GPUTarget(*target), dict(options))


def _wheels_of_triton() -> list[str]:
    """Those that put files in the `triton` that is imported. One in another folder does no harm."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return []
    neighbours = metadata.distributions(path=[str(Path(spec.origin).parents[1])])
    return sorted(
        {wheel.name for wheel in neighbours if "\ntriton/__init__.py," in f"\n{wheel.read_text('RECORD')}"}
    )
