"""Square f32 products, and NumPy's side of them."""

from collections.abc import Callable
from typing import Any

import numpy as np


def operands(size: int) -> tuple[np.ndarray, ...]:
    generator = np.random.default_rng(size)
    return tuple(generator.standard_normal((size, size), np.float32) for _ in range(2))


def multiply(form: str, a: Any, b: Any) -> Any:
    """`form` has a letter for each operand: T if it is transposed, or else N."""
    return (a.T if form[0] == "T" else a) @ (b.T if form[1] == "T" else b)


def product(size: int, form: str) -> tuple[Callable[[], object], dict[str, Any]]:
    a, b = operands(size)
    return lambda: multiply(form, a, b), {"outputs": [multiply(form, a, b)]}


def describe_blas() -> str:
    import threadpoolctl

    libraries = [
        f"{blas['internal_api']} {blas['version']} ({blas.get('architecture')} kernels, "
        f"{blas['num_threads']} threads)"
        for blas in threadpoolctl.threadpool_info()
        if blas["user_api"] == "blas"
    ]
    return f"NumPy {np.__version__} with {', '.join(libraries) or 'an unknown BLAS'}"
