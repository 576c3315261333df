"""The generated cases of every StableHLO operation."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import numpy as np

from jax_tenon.tools.conformance.case import MAKERS, Case
from jax_tenon.tools.conformance.cases import control, elementwise, movement, products, reductions
from jax_tenon.tools.conformance.elements import ELEMENTS, Operands

__all__ = ["LEFT_OUT", "MAKERS", "cases_of", "control", "elementwise", "movement", "products", "reductions"]

LEFT_OUT = {
    "the platform defines their meaning": "custom_call infeed outfeed recv send",
    "they need quantized types or dynamic shapes": "set_dimension_size uniform_dequantize uniform_quantize",
    "they have no use on one device": "async_done async_start collective_reduce cross-replica-sum",
    "every region has one": "return",
}


def cases_of(op: str, elements: Iterable[str], seed: int) -> list[Case]:
    """An operation's cases for one type do not depend on what else was chosen."""
    kinds, maker = MAKERS[op]
    cases = []
    for element in (ELEMENTS[name] for name in elements if ELEMENTS[name].kind in kinds):
        with np.errstate(all="ignore"):
            for case in maker(op, Operands(element, [seed, zlib.crc32(f"{op} {element.name}".encode())])):
                case.op, case.element = op, element.name
                cases.append(case)
    return cases
