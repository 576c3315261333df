import re
import subprocess
import sys
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_tenon.tools.conformance.fuzz.accuracy import script
from jax_tenon.tools.conformance.fuzz.accuracy.data import FACTORS, factors
from jax_tenon.tools.conformance.fuzz.accuracy.error import worst
from jax_tenon.tools.conformance.fuzz.accuracy.forms import FORMS
from jax_tenon.tools.conformance.fuzz.accuracy.generator import generate
from jax_tenon.tools.conformance.fuzz.accuracy.oracle import OutOfRangeError, evaluate

FUZZ = ("--fuzz", 3600, "--accuracy")
# Every sum becomes a loop with one accumulator, but only on Tenon.
ONE_ACCUMULATOR = """
import os

if os.environ.get("JAX_PLATFORMS") == "tenon_cpu":
    from jax import lax
    from jax.interpreters import mlir

    def one_by_one(x, axes, **_):
        rows = lax.collapse(x.transpose(*axes, *(d for d in range(x.ndim) if d not in axes)), 0, len(axes))
        return lax.scan(lambda total, row: (total + row, None), rows[0], rows[1:])[0]

    mlir.register_lowering(lax.reduce_sum_p, mlir.lower_fun(one_by_one, multiple_results=False))
"""


def test_seeded_programs_are_accurate(tenon):
    status, printed = tenon("tenon_cpu", *FUZZ, "--programs", 40, "--max-terms", 1 << 20)
    assert status == 0, printed
    assert re.search(r"^40 programs \(.*\), 0 failures$", printed, re.M)


def is_a_long_sum_of_tenths(program):
    shape = re.match(r"x = terms\('tenths', jnp.float32, \((\d+),\)", program.source)
    is_bare = program.title == "total in float32" and "def f1" not in program.source
    return is_bare and shape and int(shape[1]) > 20_000


def test_a_planted_long_run_is_found(tenon, tmp_path, monkeypatch):
    seed = next(seed for seed in range(100_000) if is_a_long_sum_of_tenths(generate(seed, 1 << 18)))
    options = (*FUZZ, "--max-terms", 1 << 18, "--programs", 1, "--seed", seed, "--save", tmp_path)
    assert tenon("tenon_cpu", *options)[0] == 0
    (tmp_path / "sitecustomize.py").write_text(ONE_ACCUMULATOR)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    status, printed = tenon("tenon_cpu", *options)
    assert status == 1, printed
    assert "wrong: total in float32: result 0 has a relative error of" in printed
    monkeypatch.setenv("JAX_PLATFORMS", "tenon_cpu")  # the fault is planted as Python starts
    again = subprocess.run([sys.executable, tmp_path / f"seed_{seed}.py"], capture_output=True, timeout=300)
    assert b"WrongAnswerError: result 0" in again.stderr


def test_a_seed_gives_one_program():
    assert generate(5) == generate(5) != generate(6)


def test_every_form_is_drawn():
    words = {word for seed in range(1000) for word in generate(seed, 100).title.split()}
    assert words >= {form.build.__name__ for form in FORMS}


@pytest.mark.parametrize("function", [jnp.sum, lambda x: jnp.cumsum(x)[-1:], lambda x: x @ jnp.ones_like(x)])
def test_the_oracle_for_float64_is_within_a_fraction_of_an_ulp(function):
    with jax.enable_x64():
        ((total, dtype),) = evaluate(function, [np.full(1 << 20, 0.1)])
    assert dtype == np.float64
    assert abs(Fraction(*total.ravel()[0].as_integer_ratio()) / (Fraction(0.1) * (1 << 20)) - 1) < 2**-55


def test_the_oracle_refuses_a_total_that_overflows():
    with pytest.raises(OutOfRangeError):
        evaluate(jnp.sum, [np.full(100, 1000, np.float16)])


@pytest.mark.parametrize("pattern", sorted(set(FACTORS)))
def test_factors_stay_in_range_in_order(pattern):
    products = np.cumprod(factors(pattern, np.float32, (2, 5000), -1, seed=1, reach=40), 1, dtype=float)
    assert np.all((products == 0) | ((products >= 2.0**-42) & (products <= 2.0**42)))


@pytest.mark.parametrize(("wrong", "size"), [(1e-6 * 1.5, 0.5), (np.nan, np.inf), (np.inf, np.inf)])
def test_a_small_element_counts_as_much_as_a_large_one(wrong, size):
    assert worst(np.float32([1e6, wrong]), np.float64([1e6, 1e-6])).size == pytest.approx(size)


@pytest.mark.parametrize(
    ("last_term", "step", "fault"), [(1e-9, -1e-7, "falls"), (0, 1e-7, "changes at a zero term")]
)
def test_a_running_total_is_checked_exactly(last_term, step, fault, monkeypatch):
    monkeypatch.setattr(jax, "jit", lambda _: lambda x: (np.float32([1, 1 + step]),))
    with pytest.raises(script.WrongAnswerError, match=fault):
        script.check(lambda x: (jnp.cumsum(x),), [np.float32([1, last_term])], [2e-5], running=(-1, False))
