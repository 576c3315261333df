"""`tenon tune` times a library's kernel against the generated one, on the template's device."""

import json

from test_tune_command import python, tenon

SCRIPT = """
import jax
import numpy as np

a = np.arange(48 * 48, dtype=np.float32).reshape(48, 48) % 7
product = jax.jit(lambda a, b: a @ b).lower(a, a).compile()
assert np.array_equal(product(a, a), a @ a)
print("product_1_48_48_48" in product.as_text())
"""
# The timings are decided here, since a busy machine could upset any real one. The library gains a choice,
# of which one option is wrong.
CUSTOMIZE = """
import dataclasses
from jax_tenon.tuning import choose
from jax_tenon.tools.autotune.programs import isolated_kernel
from jax_tenon.tools.autotune.programs import end_to_end
from jax_tenon_template import compiler

def kernel(p, own=compiler._product_kernel):
    if choose("start", 0, [1]) == 0:
        return own(p)
    source = compiler.PRODUCT.format(symbol=own(p).symbol, p=p).replace("[j] = 0", "[j] = 1")
    return dataclasses.replace(own(p), code=compiler.LIBRARY_CC(source))

compiler._product_kernel = kernel
isolated_kernel._Built.time = lambda self, runs: runs * (0.2 - 0.1 * bool(self._choices.applied))
run = end_to_end._ProgramPair.run
end_to_end._ProgramPair.run = lambda self, side: dict.fromkeys(run(self, side), 200 - 100 * side)
"""


def test_the_generated_kernel_can_beat_a_library_and_a_wrong_variant_cannot(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "sitecustomize.py").write_text(CUSTOMIZE)
    platform = {"JAX_PLATFORMS": "tenon_template"}
    done = tenon(tmp_path, "tune", "--budget", 3600, "script.py", PYTHONPATH=str(tmp_path), **platform)
    uses_library, _, row, _ = done.stdout.splitlines()
    assert uses_library == "True"
    assert row.startswith("float32[48, 48] @ float32[48, 48]")
    assert "2.00x  library Tenon;" in row

    (file,) = tmp_path.glob("records/tenon_template/*.trials")
    failed = [x for x in map(json.loads, file.read_text().strip().splitlines()) if "failure" in x]
    assert {(x["candidate"]["template products: start"], x["failure"]) for x in failed} == {(1, "wrong")}
    assert python(tmp_path, "script.py", **platform).stdout == "False\n"
