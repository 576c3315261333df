"""Tunes the blocks of a Pallas matrix product. A second run takes the winner from its record.

Pallas compiles only for TPUs and for GPUs under stock JAX. Elsewhere its interpreter runs the kernel, and
the table says so: the winner is then the interpreter's, and is never used on a device.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jax_tenon.tuning import tune_kernel


def multiply_blocks(left: Any, right: Any, result: Any) -> None:
    result[...] = jnp.dot(left[...], right[...], precision="highest")


def matmul(left: jax.Array, right: jax.Array, *, rows: int = 8, columns: int = 128) -> Any:
    (m, k), (_, n) = left.shape, right.shape
    return pl.pallas_call(
        multiply_blocks,
        out_shape=jax.ShapeDtypeStruct((m, n), left.dtype),
        grid=(m // rows, n // columns),  # wrong for blocks that do not divide, as the tuner will find
        in_specs=[
            pl.BlockSpec((rows, k), lambda i, j: (i, 0)),
            pl.BlockSpec((k, columns), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j: (i, j)),
        interpret=jax.default_backend() not in ("tpu", "gpu"),
    )(left, right)


def main() -> None:
    random = np.random.default_rng(0)
    inputs = [random.standard_normal((256, 256), np.float32) for _ in range(2)]
    reference = functools.partial(jnp.matmul, precision="highest")
    space = {"rows": [8, 32, 96, 128], "columns": [128, 256]}

    tuned = tune_kernel(matmul, reference, inputs, space, budget=20)

    print(f"{tuned.parameters}, for {tuned.device}")
    np.testing.assert_allclose(jax.jit(tuned)(*inputs), inputs[0] @ inputs[1], atol=1e-3)


if __name__ == "__main__":
    main()
