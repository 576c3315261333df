"""The arrays and options that jaxlib's LAPACK handlers take. Any other call is left to the handler."""

from __future__ import annotations

import numpy as np

from jax_tenon.compiler.graph.ops import Call
from jax_tenon.compiler.graph.types import C64, C128, F32, F64, I32

_TYPES = {"s": F32, "d": F64, "c": C64, "z": C128}
# An array is its axes after the batch, then `:r` if it is real or `:i` if it is int32. k is min(m, n).
# Axes named `*` have any size. The options are letters.
_SIGNATURES = {
    "getrf": ("mn", "mn k:i :i", ""),
    "potrf": ("nn", "nn :i", "uplo"),
    "trsm": ("jj mn", "mn", "side uplo diag trans_x"),
    "geqrf": ("mn", "mn k", ""),
    **dict.fromkeys(("orgqr", "ungqr"), ("mn *", "mn", "")),
    "ormqr": ("j* * mn", "mn", ""),
    **dict.fromkeys(("syevd", "heevd"), ("nn", "nn n:r :i", "uplo mode")),
    **dict.fromkeys(("gesdd", "gesvd"), ("mn", "mn k:r ** ** :i", "mode")),
    "gtsv": ("n n n n*", "n n n n* :i", ""),
}


def is_well_formed(call: Call, type_letter: str, name: str) -> bool:
    if name not in _SIGNATURES:
        return False
    operands, results, options = (part.split() for part in _SIGNATURES[name])
    given, dtype = call.operand_types, _TYPES[type_letter]
    if name == "trsm" and len(given) == 3 and given[2] == (dtype, ()):  # older modules pass alpha
        given = given[:2]
    if (len(given), len(call.result_types)) != (len(operands), len(results)):
        return False
    if not all(isinstance(call.attributes.get(option), np.integer) for option in options):
        return False
    batch, sizes = given[0].shape[: -len(operands[0])], dict[str, int]()
    for spec, (found, shape) in zip(operands + results, given + call.result_types, strict=True):
        axes, _, kind = spec.partition(":")
        if found is not {"": dtype, "r": dtype.real, "i": I32}[kind] or shape[: len(batch)] != batch:
            return False
        if len(shape) != len(batch) + len(axes):
            return False
        if any(x != "*" and sizes.setdefault(x, n) != n for x, n in zip(axes, shape[len(batch) :])):
            return False
    if name == "ormqr":
        return {"left", "transpose"} <= call.attributes.keys() and (
            sizes["j"] == sizes["m" if call.attributes["left"] else "n"]
        )
    if "j" in sizes:
        return sizes["j"] == sizes["m" if call.attributes["side"] == ord("L") else "n"]
    return "k" not in sizes or sizes["k"] == min(sizes["m"], sizes["n"])
