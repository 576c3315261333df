"""Runs plain JAX on the stand-in, in a worker that sees one chip, and says what FlyDSL made of it."""

import os
from contextlib import nullcontext
from unittest import mock

import jax
import numpy as np

from jax_tenon.tools.explain.capture import capture
from jax_tenon_rocm.flydsl_kernels import plan


def run_on_gpu(function, argument_sets, tile=None):
    """The result for each set of arguments, and the patterns that FlyDSL took."""
    os.environ["TENON_AITER"] = "off"
    placed = jax.device_put(argument_sets, jax.devices("tenon_rocm")[0])
    forced = mock.patch.object(plan, "candidates", lambda *_: [tile]) if tile else nullcontext()
    with capture() as programs, forced:
        compiled = jax.jit(lambda *x: function(*x)).lower(*placed[0]).compile()
    (program,) = programs.values()
    taken = taken_by_flydsl(program.offers)
    assert ("flydsl_" in compiled.as_text()) == bool(taken)
    return [np.asarray(compiled(*arguments)) for arguments in placed], taken


def taken_by_flydsl(offers):
    return [o.pattern for o in offers if any(v.library == "FlyDSL" and v.chosen for v in o.verdicts)]
