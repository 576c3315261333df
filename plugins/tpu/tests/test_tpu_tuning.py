"""Tiles by way of the tuner: searched and run on the stand-in, and compiled by libtpu.

libtpu is only loaded in a child under `with-libtpu`, which runs this file as a script.
"""

import functools
import json
import math
import os
import pickle
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax, nn
from jax.experimental import topologies

from jax_tenon import TenonError, _core
from jax_tenon.choices.options import Choices, Chooser, choosing
from jax_tenon.choices.records import read_stored, record_files
from jax_tenon.choices.winners import kernel_record
from jax_tenon.runtime.forwarded_kernels import Forwarded, watch_forwarded
from jax_tenon.runtime.winners import read_again
from jax_tenon.tools.autotune.programs.forwarded_campaign import tune_forwarded
from jax_tenon.tools.explain.rewrites import watch_rewrites
from jax_tenon.tuning import tune
from jax_tenon_tpu import TpuBackend, expert_parallel_mlp
from jax_tenon_tpu.chips import V5E, standin_chip
from jax_tenon_tpu.rewriting import fusing
from jax_tenon_tpu.rewriting.tunable import RecipeAlone

pytestmark = pytest.mark.standin


def dense(x, up, down):
    return nn.relu(x @ up + up[0]) @ down


def grouped(x, up, down):
    sizes = (x[: len(up), 0] > 0) * np.int32(len(x) // 5)
    return lax.ragged_dot(nn.gelu(lax.ragged_dot(x, up, sizes)), down, sizes)


def stacked(x, up, down):
    return lax.scan(lambda x, weights: (nn.relu(x @ weights[0]) @ weights[1], None), x, (up, down))[0]


def layer(x, up, down, devices=None):
    mesh = jax.sharding.Mesh(np.array(devices or jax.devices()[:1]), ("experts",))
    choices = np.arange(2 * len(x), dtype=np.int32).reshape(-1, 2) % len(up)
    return expert_parallel_mlp(x, choices, x[:, :2], up=up, down=down, mesh=mesh, axis_name="experts")


def shapes(function, tokens, hidden, width):
    experts = () if function is dense else (4,)
    return (tokens, hidden), (*experts, hidden, width), (*experts, width, hidden)


def operands(function):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes(function, 20, 8, 150)]


def forget():
    read_again()
    jax.clear_caches()


def plant(kernel, choice, device=None):
    kernel_record(kernel.platform, kernel.name, *[device or kernel.device] * 2).write(choice, 1.0)
    forget()


def kernel_of(function, *arguments):
    jax.clear_caches()
    with watch_forwarded() as forwarded:
        jax.jit(function).lower(*arguments).compile()
    return next(iter(forwarded.places))  # the stand-in may find one more, inside an interpreted kernel


@pytest.fixture(autouse=True)
def private_records(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("TENON_TUNING_DIR", str(tmp_path / "records"))
        yield
    forget()


@pytest.fixture
def tiles_made(monkeypatch):
    made, kernel_module = set(), fusing.kernel_module
    monkeypatch.setattr(fusing, "kernel_module", lambda *given: made.add(given[-1]) or kernel_module(*given))
    return made


def assert_right(function):
    arguments = operands(function)
    expected = jax.jit(function)(*jax.device_put(arguments, jax.devices("cpu")[0]))
    np.testing.assert_allclose(jax.jit(function)(*arguments), expected, atol=1e-5 * np.abs(expected).max())


SCRIPT = """
import jax, numpy as np
jax.config.update("jax_compilation_cache_dir", "jax-cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x, up, down = (np.ones(shape, np.float32) for shape in ((20, 8), (8, 150), (150, 8)))
assert (np.asarray(jax.jit(lambda x, up, down: jax.nn.relu(x @ up) @ down)(x, up, down)) == 1200).all()
"""


def test_the_command(tmp_path):
    (tmp_path / "model.py").write_text(SCRIPT)
    command = [Path(sys.executable).with_name("tenon"), "tune", "--budget", "0", "model.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.glob("jax-cache/*"))  # a hit there would hide the kernel
    printed = done.stdout
    assert "MLP, float32[20, 8] by 150  100%" in printed and "0 of 1 kernels got faster" in printed
    (record,) = (read_stored(file).record for file in record_files())
    assert record.device == record.target == f"stand-in for {standin_chip().device_kind}"
    assert [trial.failure for trial in record.trials()] == [None]


class FasterInSmallTiles(RecipeAlone):
    def build(self, candidate):
        contender, tiles = super().build(candidate), self.choice()
        contender.time = lambda runs: runs * (tiles.tokens if tiles else 100)
        return contender


def test_a_search_from_python_stores_its_winner_and_uses_it(monkeypatch, tiles_made):
    cache = {}  # for the rewrites: this process has the one on disk turned off
    monkeypatch.setattr(_core, "find_in_cache", cache.get)
    monkeypatch.setattr(_core, "store_in_cache", cache.__setitem__)
    monkeypatch.setattr(fusing, "RecipeAlone", FasterInSmallTiles)
    function = jax.jit(dense)
    function(*operands(dense))
    assert any(cache.values())  # which must hide neither the kernel nor its winner
    report = tune(function, *operands(dense), budget=math.inf, progress=False)
    assert [(x.winner, x.speed_up, x.failures) for x in report.kernels] == [({"tokens": 16}, 2, 0)]
    assert "these kernels together should run 2.00x" in str(report)
    (stored,) = map(read_stored, record_files())
    assert {name for trial in stored.record.trials() for name in trial.candidate} <= {"fused", "tokens"}
    tiles_made.clear()
    assert_right(dense)
    assert [tiles.tokens for tiles in tiles_made] == [16]


def test_only_an_offered_winner_for_this_device_is_used(tiles_made):
    kernel = kernel_of(grouped, *operands(grouped))
    (default,) = tiles_made
    plant(kernel, {"rows": 16}, standin_chip().device_kind)
    plant(kernel, {"rows": 17, "width": 1 << 30, "fused": "no", "colour": 1})
    assert_right(grouped)
    assert tiles_made == {default}
    plant(kernel, {"rows": 16, "width": 128})
    assert_right(grouped)
    assert tiles_made == {default, replace(default, rows=16, chunk=16, width=128)} != {default}
    plant(kernel, {"fused": False})
    with watch_rewrites() as rewrites:
        jax.jit(grouped).lower(*operands(grouped)).compile()
    assert "tuning found it faster unfused" in "".join(rewrites.lines())


@pytest.mark.parametrize("function", [grouped, stacked, layer])
def test_other_candidates_pass_the_check_and_wrong_results_do_not(function):
    arguments = [x.astype("bfloat16") for x in operands(function)]
    subject = pickle.loads(kernel_of(function, *arguments).subject)
    expected = subject.expected()
    candidate = {"rows": 16, "width": 128} if function is layer else {"fused": False}
    with choosing(Chooser("", choices := Choices(candidate))):
        (actual,) = subject.build(candidate).results()
    assert choices.applied == candidate and subject.fault([actual], expected) is None
    assert subject.fault([(actual * 1.05).astype(actual.dtype)], expected)


def test_a_search_that_could_not_have_the_device_is_refused(monkeypatch):
    with pytest.raises(TenonError, match="No program got a kernel"):
        tune(jax.jit(lambda x: -x), 1.0)
    kernel = kernel_of(dense, *operands(dense))
    with pytest.raises(TenonError, match="ran as 2 processes"):
        tune_forwarded(Forwarded(1, 2, Counter([kernel])), 1, False)
    with pytest.raises(TenonError, match="TPU v5 lite, which is not this device"):
        replace(pickle.loads(kernel.subject), chip=V5E, interpret=False).build({})
    monkeypatch.setattr(TpuBackend, "library", lambda _: Path("libtpu.so"))
    with pytest.raises(TenonError, match=r"holds the devices of tenon_tpu.*`tenon tune SCRIPT`"):
        tune(pytest.fail)


@pytest.mark.libtpu
def test_libtpu_compiles_winners_and_never_gets_the_stand_ins(monkeypatch):
    monkeypatch.delenv("STANDIN_TPU")
    wrapper = Path(__file__).parents[1] / "tools/with-libtpu"
    done = subprocess.run([wrapper, "python", __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    # The kernels in each program, and whether it is the untuned one.
    outcomes = [[1, True], [1, False]]
    assert json.loads(done.stdout) == {
        "dense": [*outcomes, [0, False]],
        "grouped": outcomes,
        "layer": outcomes,
    }


def compile_winners(topology, function, choices):
    device = topologies.get_topology_desc(topology, "tenon_tpu").devices[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("experts",)), jax.P())
    arguments = [
        jax.ShapeDtypeStruct(x, "bfloat16", sharding=sharding) for x in shapes(function, 200, 256, 1024)
    ]
    if function is layer:
        function = functools.partial(layer, devices=[device])
    kernel, texts = kernel_of(function, *arguments), []
    plants = [({}, None), (choices[0], f"stand-in for {device.device_kind}"), *((x, None) for x in choices)]
    for choice, name in plants:
        plant(kernel, choice, name)
        texts.append(jax.jit(function).lower(*arguments).compile().as_text())
    return [(text.count('custom_call_target="tpu_custom_call"'), text == texts[0]) for text in texts[1:]]


if __name__ == "__main__":
    import libtpu

    os.environ["TPU_LIBRARY_PATH"] = libtpu.get_library_path()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # so that equal programs have equal text
    of_dense = [{"tokens": 64, "inner": 256}, {"fused": False}]
    of_experts = [{"rows": 16, "width": 128}]
    cases = ("tpu7x:2x2x1", dense, of_dense), ("v6e:2x2", grouped, of_experts), ("v5e:2x2", layer, of_experts)
    print(json.dumps({case[1].__name__: compile_winners(*case) for case in cases}))
