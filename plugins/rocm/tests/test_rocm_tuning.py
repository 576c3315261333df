"""What `tenon tune` may choose for a claimed pattern builds alone, and passes the tuner's own check."""

import pickle

import jax
import numpy as np
import pytest
from jax import lax
from ml_dtypes import bfloat16

from jax_tenon.tools.autotune.programs.isolated_kernel import IsolatedKernel
from jax_tenon.tools.autotune.programs.survey import Job, survey
from jax_tenon.tools.autotune.programs.watching import watch

pytestmark = pytest.mark.standin
TENON, SMALLEST = {"library": "Tenon"}, {"FlyDSL: tile": "32x64 tiles, 128 bytes deep, on 1x2 waves"}
CASES = {
    "then": (
        lambda a, b, c: jax.nn.gelu(a @ b + c),
        [(128, 128), (128, 96), (96,)],
        [TENON, SMALLEST, {"FlyDSL: epilogue": False}],
    ),
    "causal attention": (
        lambda *x: jax.nn.dot_product_attention(*x, is_causal=True),
        [(1, 96, 2, 32)] * 3,
        [TENON],
    ),
    "by groups": (
        lambda a, b, c: lax.ragged_dot(a, b, c.astype("int32") * 32),
        [(96, 64), (3, 64, 64), (3,)],
        [TENON],
    ),
}


@pytest.mark.parametrize("label", CASES)
def test_other_choices_agree_with_the_default(label, tmp_path):
    function, shapes, candidates = CASES[label]
    with watch() as watched:
        jax.jit(function)(*(np.ones(shape, bfloat16) for shape in shapes)).block_until_ready()
    job = Job(tmp_path / "recipe")
    job.recipe_file.write_bytes(pickle.dumps(watched[0].recipe))
    (name,) = (name for name, found in survey(job).kernels.items() if label in found.label)
    subject = IsolatedKernel(job, name)
    expected, codes = subject.expected(), set()
    for candidate in [{}, *candidates]:
        contender = subject.build(candidate)
        results = contender.results()
        assert subject.fault(results, expected) is None, candidate
        codes.add(contender.code)
        contender.close()
    subject.close()
    assert len(codes) == 1 + len(candidates)
    # The slack for roundings does not hide one late row that is a tenth too large.
    results[0][-64:] *= bfloat16(1.1)
    assert "wrong" in subject.fault(results, expected)
