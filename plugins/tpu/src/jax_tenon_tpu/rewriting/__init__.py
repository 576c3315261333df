"""Finds MLPs in StableHLO, and replaces each by one Pallas kernel."""

from __future__ import annotations

import logging

from jax_tenon.forwarding import Finding, Rewritten
from jax_tenon_tpu.chips import Chip
from jax_tenon_tpu.contender import CONTENDER

_NAMES_OF_PRODUCTS = (b"dot_general", b"ragged_dot", b"stablehlo.dot", b"dot_v1")


def rewrite(code: bytes, chip: Chip, *, interpret: bool) -> Rewritten:
    """`code` is what PJRT's Compile gets. Unless an MLP is replaced, the same bytes come back."""
    # Bytecode, too, spells out the name of each kind of op in it.
    if CONTENDER.encode() in code or not any(name in code for name in _NAMES_OF_PRODUCTS):
        return Rewritten(code)
    try:
        from jax_tenon_tpu.rewriting.fusing import fuse

        return fuse(code, chip, interpret)
    except Exception as error:
        reason = f"the rewrite failed, so the program is unchanged: {type(error).__name__}: {error}"
        logging.getLogger("jax_tenon").warning("tenon_tpu: %s", reason)
        return Rewritten(code, (Finding("the whole program", "", False, reason),), temporary=True)
