"""Compares Tenon with StableHLO's reference interpreter, which runs JAX's own lowering."""

import jax
import numpy as np
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


def numbers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, so that sums are exact in any order, and ties are common."""
    return np.random.default_rng([seed, *shape]).integers(-9, 10, shape).astype(dtype)


def interpret(function, *arguments):
    exported = jax.export.export(jax.jit(function, keep_unused=True))(*arguments)
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, exported.mlir_module_serialized)
        inputs = [
            ir.DenseElementsAttr.get(np.asarray(x, order="C"), signless=x.dtype.kind != "u")
            for x in arguments
        ]
        return [np.array(x) for x in stablehlo.eval_module(module, inputs)]


def check(function, *arguments, tolerance=0):
    assert "tenon" in jax.devices()[0].client.platform_version
    results = jax.tree.leaves(jax.jit(function)(*arguments))
    for result, expected in zip(results, interpret(function, *arguments), strict=True):
        np.testing.assert_allclose(np.asarray(result), expected, rtol=tolerance, atol=tolerance, strict=True)
