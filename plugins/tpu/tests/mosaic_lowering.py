"""Lowers the kernels to Mosaic with no libtpu. Run as a script, it records their digests."""

import base64
import contextlib
import functools
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental.mosaic.dialects import tpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from jaxlib.mlir import ir
from mosaic_cases import AXIS, CASES

from jax_tenon.forwarding import parse_module
from jax_tenon_tpu import experts, tuning
from jax_tenon_tpu.chips import CHIPS
from jax_tenon_tpu.rewriting import rewrite, tunable

DIGESTS = Path(__file__).with_name("mosaic_digests.json")


class Kernel(NamedTuple):
    """A `tpu_custom_call`, with no source locations."""

    name: str
    types: list[str]
    config: dict
    mosaic: str


class Lowered(NamedTuple):
    shipped: list[Kernel]  # what libtpu would get for the untuned program
    by_tiles: dict[object, Kernel]  # each kernel in isolation

    def digest(self):
        kernels = [*self.shipped, *self.by_tiles.values()]
        return hashlib.sha256(json.dumps(kernels).encode()).hexdigest()[:16]


@functools.cache
def lower(name, chip):
    case = CASES[name]
    with _compiling_for(chip), jax.default_matmul_precision(case.precision):
        with _watching_the_tuner() as (subjects, offers):
            code = _export(case.program, *case.operands())
            rewritten = rewrite(code, chip, interpret=False)
        assert len(subjects) == len(offers) == 1, rewritten.findings
        (subject,), (offered,) = subjects, offers
        if case.combine:
            subject = replace(subject, recipe=replace(subject.recipe, activation=case.combine))
        operands = _operand_shapes(subject)
        by_tiles = {}
        for tiles in offered if case.every_tile else offered[:1]:
            (by_tiles[tiles],) = _kernels(_export(functools.partial(subject.compute, tiles), *operands))
    return Lowered(_kernels(rewritten.code), by_tiles)


@contextlib.contextmanager
def _compiling_for(chip):
    device = AbstractDevice(chip.device_kind, 1, "tpu")
    mesh = AbstractMesh((1,), (AXIS,), (AxisType.Auto,), abstract_device=device)
    # An export would otherwise avoid Mosaic's newer ops, which `jit` uses.
    option = "jax_export_ignore_forward_compatibility"
    before = getattr(jax.config, option)
    jax.config.update(option, True)
    try:
        with jax.sharding.use_abstract_mesh(mesh), mock.patch.object(experts, "standin_chip", lambda: None):
            yield
    finally:
        jax.config.update(option, before)


@contextlib.contextmanager
def _watching_the_tuner():
    """Gives the kernels that ask for tiles, and what each is offered. No stored winner is read."""
    subjects, offers = [], []

    def tuned(subject):
        subjects.append(subject)
        return subject.choice()

    def choose_tiles(offered):
        offers.append(offered)
        return offered[0]

    with (
        mock.patch.object(tuning.IsolatedKernel, "tuned", tuned),
        mock.patch.object(tunable, "choose_tiles", choose_tiles),
        mock.patch.object(experts, "choose_tiles", choose_tiles),
    ):
        yield subjects, offers


def _operand_shapes(subject):
    if isinstance(subject, tunable.RecipeAlone):
        return subject.recipe.operands
    x, mlp, routing_weights = subject.shapes
    return x, mlp, jax.ShapeDtypeStruct(routing_weights.shape, "int32"), routing_weights


def _export(function, *operands):
    return jax.export.export(jax.jit(function), platforms=["tpu"])(*operands).mlir_module_serialized


def _kernels(code):
    found = []

    def visit(op):
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == "tpu_custom_call"
        ):
            config = json.loads(op.attributes["backend_config"].value)
            mosaic = _text(base64.b64decode(config["custom_call_config"].pop("body")))
            config["custom_call_config"].pop("debug_locations", None)
            types = [str(value.type) for value in (*op.operands, *op.results)]
            found.append(Kernel(op.attributes["kernel_name"].value, types, config, mosaic))
        return ir.WalkResult.ADVANCE

    module = parse_module(code)
    module.operation.walk(visit)
    return found


def _text(bytecode):
    with ir.Context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        return ir.Module.parse(bytecode).operation.get_asm(enable_debug_info=False)


if __name__ == "__main__":
    digests = {name: {chip.name: lower(name, chip).digest() for chip in CHIPS} for name in CASES}
    DIGESTS.write_text(json.dumps({"jax": jax.__version__, "digests": digests}, indent=1) + "\n")
