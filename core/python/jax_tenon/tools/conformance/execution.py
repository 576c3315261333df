"""Runs cases on the device, or in StableHLO's reference interpreter. Both are for workers to call."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_tenon.tools.conformance.case import Case, Type, by_case, calls, constant, module
from jax_tenon.tools.conformance.elements import ELEMENTS, Array, Element, part_of

_WIDEST = {"b": "i1", "i": "i64", "u": "ui64", "f": "f64", "c": "f64"}


def known_ops() -> set[str]:
    """The operations in the installed jaxlib's StableHLO."""
    from jaxlib.mlir.dialects import stablehlo

    names = (getattr(x, "OPERATION_NAME", "") for x in vars(stablehlo).values() if isinstance(x, type))
    return {name.removeprefix("stablehlo.") for name in names if name}


def run_on_device(cases: Sequence[Case]) -> list[list[Array]]:
    import jax
    from jax.extend import backend
    from jaxlib import xla_client

    lines, operands, results = calls(cases)
    device = jax.devices()[0]
    text, options = module(cases, operands, lines, results), backend.get_compile_options(1, 1)
    executable = device.client.compile_and_load(text, xla_client.DeviceList((device,)), options)
    outputs = executable.execute([jax.device_put(x, device) for x in operands.values()])
    return by_case(cases, map(np.array, outputs))


def claiming_libraries(case: Case) -> list[str]:
    """The kernel libraries that take a part of the case, on a Tenon backend that has a driver."""
    from jax_tenon.compiler.frontend.module import read_program
    from jax_tenon.compiler.transforms.library_calls import Offer, claim_library_kernels
    from jax_tenon.runtime.driver import Device, Driver
    from jax_tenon.runtime.installed import NoDriverError, load_backend

    if not (platform := os.environ["JAX_PLATFORMS"]).startswith("tenon_"):
        return []
    try:
        backend = load_backend(platform)
    except NoDriverError:
        return []
    with Device(Driver(backend.driver_library())) as device:
        libraries = backend.code_generator(device.target).libraries
    offers: list[Offer] = []
    if libraries:
        claim_library_kernels(read_program(case.function("main").encode()).graph, libraries, offers)
    return sorted({verdict.library for offer in offers for verdict in offer.verdicts if verdict.chosen})


def interpret(cases: Sequence[Case]) -> list[list[Array]]:
    """The results, widened. Python's bindings can read no narrow or complex attribute."""
    lines, operands, results = calls(cases)
    lines = [f"{name} = {constant(x)}" for name, x in operands.items()] + lines
    readable: dict[str, Type] = {}
    for name, type in results.items():
        wide, part = (
            Type(ELEMENTS[_WIDEST[type.element.kind]], type.shape),
            Type(part_of(type.element), type.shape),
        )
        for op in ("real", "imag") if type.element.kind == "c" else ("convert",):
            new = f"%w{len(readable)}"
            lines.append(f"{new}_part = stablehlo.{op} {name} : ({type}) -> {part}")
            lines.append(f"{new} = stablehlo.convert {new}_part : ({part}) -> {wide}")
            readable[new] = wide
    parts = iter(_evaluate(module(cases, {}, lines, readable), list(readable.values())))
    return by_case(cases, (_next_result(parts, type.element) for type in results.values()))


def _next_result(parts: Iterator[Array], element: Element) -> Array:
    first = next(parts)
    if element.kind == "c":
        return np.stack([first, next(parts)], -1).view(np.complex128)[..., 0]
    # Some versions of the interpreter widen this type's NaN to infinity, which it does not have.
    return np.where(np.isinf(first), np.nan, first) if element.name == "f8E8M0FNU" else first


def _evaluate(text: str, types: Sequence[Type]) -> list[Array]:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    with _context():
        results = stablehlo.eval_module(ir.Module.parse(text), [])
        return [
            np.zeros(type.shape, type.element.dtype) if 0 in type.shape else np.array(x).reshape(type.shape)
            for x, type in zip(results, types, strict=True)
        ]


def _context() -> Any:
    from jax.interpreters import mlir

    return mlir.make_ir_context()
