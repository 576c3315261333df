"""`tenon tune` on a GPU's emulator, and the options that the schedules offer it."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_tenon.tuning import Record

SCRIPT = """
import jax
import numpy as np

a = np.arange(70 * 150, dtype=np.float32).reshape(70, 150) % 7
product = jax.jit(lambda a: a @ a.T).lower(a).compile()
assert np.array_equal(product(a), a @ a.T)
print(product.as_text())
"""


def test_a_record_has_the_devices_own_name_and_only_that_device_uses_it(tmp_path, monkeypatch):
    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / "records"))
    (tmp_path / "script.py").write_text(SCRIPT)
    untuned = python("-m", "jax_tenon.tools.cli.main", "tune", "--budget", "0", "script.py")
    assert untuned.endswith("0 of 1 kernels got faster in 1 trial.\n")
    (file,) = tmp_path.glob("records/*/*.json")
    key = json.loads(file.read_text())["key"]
    assert key["device"] == jax.devices()[0].device_kind
    assert ("stand-in" in key["device"]) == ("STANDIN_BACKEND" in os.environ)
    assert "seconds" in json.loads(file.with_suffix(".trials").read_text())

    winner = {"group size": 128, "tile depth": 8, "parts of the depth": 2}
    Record(**key | {"device": "another card"}).write(winner, 1.0)
    assert untuned.startswith(python("script.py"))
    Record(**key).write(winner, 1.0)
    assert not untuned.startswith(python("script.py"))


@pytest.mark.parametrize("seed", range(3))
def test_options_give_the_same_results(choose_at_random, seed):
    def function(xp, x, w):
        return x @ w, x.sum(0), x - x.max(1, keepdims=True), x.T * 2

    random, taken = np.random.default_rng(0), choose_at_random(seed)
    x, w = (random.integers(-4, 5, shape).astype(np.float32) for shape in ((37 + seed, 264), (264, 45)))
    for actual, expected in zip(jax.jit(lambda x, w: function(jnp, x, w))(x, w), function(np, x, w)):
        np.testing.assert_array_equal(actual, expected)
    assert {"group size", "threads for each row"} <= {name.rpartition(": ")[2] for name, _ in taken}
