import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_tenon.tools.conformance.fuzz import script
from jax_tenon.tools.conformance.fuzz.data import NAMES
from jax_tenon.tools.conformance.fuzz.generator import generate
from jax_tenon.tools.conformance.numpy_lax import AmbiguousError, lax


@pytest.mark.parametrize("programs", [25, pytest.param(200, marks=pytest.mark.slow)])
def test_seeded_programs_pass(tenon, programs):
    status, printed = tenon("tenon_cpu", "--fuzz", 3600, "--programs", programs)
    assert status == 0, printed
    assert re.search(rf"^{programs} programs \([1-9]\d* also interpreted\), 0 failures$", printed, re.M)


def depends_on_reversal(program):
    answers = []
    for library in (lax, SimpleNamespace(**vars(lax) | {"rev": lambda x, _: x})):
        names = {**NAMES, "lax": library}
        exec(program.source(), names)
        answers.append(names["program"](*names["arguments"]))
    return not all(map(np.array_equal, *answers))


def test_a_planted_wrong_answer_is_found_and_shrunk(tenon, plant, tmp_path, monkeypatch):
    plant(reverse="lambda scope, op, x: x")
    programs = enumerate(map(generate, range(1000)))
    seed = next(seed for seed, x in programs if 8 <= x.step_count <= 20 and depends_on_reversal(x))
    status, printed = tenon("tenon_cpu", "--fuzz", 3600, "--programs", 1, "--seed", seed, "--save", tmp_path)
    assert status == 1, printed
    path = tmp_path / f"seed_{seed}.py"
    assert re.findall(r"lax\.(\w+)", path.read_text()) == ["rev"]
    monkeypatch.setenv("JAX_PLATFORMS", "tenon_cpu")  # the fault is planted as Python starts
    again = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=300)
    assert "WrongAnswerError: result 0" in again.stderr


def test_a_seed_gives_one_program():
    assert generate(5).source() == generate(5).source() != generate(6).source()


def test_the_oracle_refuses_sums_that_depend_on_their_order():
    assert lax.reduce_sum(np.float32([2**22, 1, -(2**22)]), (0,)) == 1
    with pytest.raises(AmbiguousError):
        lax.reduce_sum(np.float32([2**24, 1, -(2**24)]), (0,))


def test_a_changed_argument_is_noticed(monkeypatch):
    def overwriting(x):
        result = x.copy()
        x[0] = 9
        return (result,)

    monkeypatch.setattr(jax, "device_put", lambda x: x)
    monkeypatch.setattr(jax, "jit", lambda *_, **__: overwriting)
    with pytest.raises(script.WrongAnswerError, match="argument 0"):
        script.check(lambda x: (x,), [np.zeros(3)])


def test_other_bits_in_a_second_run_are_noticed(monkeypatch):
    zeros = iter([0.0, -0.0])
    monkeypatch.setattr(jax, "jit", lambda *_, **__: lambda: (next(zeros),))
    with pytest.raises(script.WrongAnswerError, match="second run"):
        script.check(lambda: (np.float64(0),), [])
