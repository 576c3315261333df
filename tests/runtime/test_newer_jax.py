"""A JAX newer than any tested, played by the installed one with its private names broken."""

import os
import re
import subprocess
import sys
import textwrap
from importlib import metadata

import pytest

from jax_tenon.jax_bridge import used_names, version_check

NEWER = """
import jax, jaxlib.version, numpy as np, sys
from jax._src import array, compiler, mesh, xla_bridge
from jax._src.interpreters import mlir
from jaxlib import _jax, xla_client
from jaxlib.mlir.dialects import stablehlo
jax.__version__ = jaxlib.version.__version__ = "7.0.0.dev3"
"""
RUN = """
try:
    total = jax.jit(lambda x: x @ x)(np.arange(4.0))
    print(total, "tenon" if "tenon" in total.device.client.platform_version else "stock")
except RuntimeError as error:
    print(error)
"""
# How to break it, and what the message must name.
BREAKS = {
    "an import": ("del mesh.thread_resources", "thread_resources"),
    "a module": (
        "del jax._src.custom_partitioning; sys.modules['jax._src.custom_partitioning'] = None",
        "custom_partitioning",
    ),
    "a name used to start": ("del xla_client.make_c_api_client", "make_c_api_client"),
    "a name used by the compiler": ("del stablehlo.GatherDimensionNumbers", "GatherDimensionNumbers"),
    "a type used to register": ("mlir._platforms_with_donation = ('cpu',)", "append"),
    "arguments used to start": ("xla_client.make_c_api_client = lambda name: None", "positional argument"),
    "arguments used by the compiler": (
        "stablehlo.deserialize_portable_artifact = lambda: None",
        "positional argument",
    ),
}
QUICK = ("an import", "arguments used to start")


def assert_is_the_message(text, cause):
    (line,) = text.splitlines()
    assert line.count("does not fit") == 1
    for part in (f"jax-tenon {metadata.version('jax-tenon')}", "jax 7.0.0.dev3", cause, "JAX_PLATFORMS=cpu"):
        assert part in line
    assert f"pip install jax=={version_check.NEWEST_TESTED}" in line


def test_every_name_that_tenon_takes_is_in_this_jax():
    used_names.require_all()


def test_a_name_that_is_gone_is_found(monkeypatch):
    monkeypatch.delattr("jaxlib.cpu._lapack.initialize")
    with pytest.raises(AttributeError, match=re.escape("jaxlib.cpu._lapack.initialize is gone")):
        used_names.require_all()


def test_nothing_is_said_if_it_fits(run_python):
    done = run_python(NEWER + RUN)
    assert (done.stdout, done.stderr) == ("14.0 tenon\n", "")


@pytest.mark.parametrize(
    "what", [pytest.param(what, marks=() if what in QUICK else pytest.mark.slow) for what in BREAKS]
)
def test_a_version_error_is_said_once_and_jax_carries_on(run_python, what):
    damage, cause = BREAKS[what]
    done = run_python(NEWER + damage + RUN)
    assert done.stdout == "14.0 stock\n"
    assert_is_the_message(done.stderr, cause)


@pytest.mark.slow
@pytest.mark.parametrize("what", QUICK)
def test_a_platform_that_was_asked_for_fails_with_the_message(run_python, what):
    damage, cause = BREAKS[what]
    done = run_python(NEWER + damage + RUN, JAX_PLATFORMS="tenon_cpu")
    assert done.stderr == ""
    assert_is_the_message(done.stdout, cause)


@pytest.mark.slow
def test_nothing_is_said_to_one_who_chose_the_stock_cpu(run_python):
    done = run_python(NEWER + BREAKS["an import"][0] + RUN, JAX_PLATFORMS="cpu")
    assert (done.stdout, done.stderr) == ("14.0 stock\n", "")


@pytest.mark.slow
def test_a_version_error_that_a_later_program_meets_fails_only_that_one(run_python):
    script = """
        jax.devices()
        read, stablehlo.deserialize_portable_artifact = stablehlo.deserialize_portable_artifact, lambda: None
        try:
            jax.jit(lambda x: -x)(1)
        except RuntimeError as error:
            print(error, file=sys.stderr)
        stablehlo.deserialize_portable_artifact = read
    """
    done = run_python(NEWER + textwrap.dedent(script) + RUN)
    assert done.stdout == "14.0 tenon\n"
    assert_is_the_message(done.stderr, "positional argument")


@pytest.mark.parametrize(
    ("untested", "module", "expected"),
    [
        (True, "jax._src.core", version_check.JaxVersionError),
        (True, "jax_tenon.compiler.frontend.parse", version_check.JaxVersionError),
        (False, "jax._src.core", TypeError),
        (True, "jax_tenon_acme", TypeError),
    ],
)
def test_only_an_untested_jax_is_blamed_and_not_for_a_backend(monkeypatch, untested, module, expected):
    monkeypatch.setattr(version_check, "is_untested", lambda: untested)
    with pytest.raises(expected), version_check.explained():
        exec("len(1)", {"__name__": module})


@pytest.mark.slow
def test_the_doctor_gives_the_cause_and_the_fix(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NEWER + BREAKS["an import"][0])
    done = subprocess.run(
        [sys.executable, "-m", "jax_tenon.tools.cli.main", "doctor"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": ""},
        capture_output=True,
        text=True,
    )
    assert done.stdout.count("PROBLEM") == 1
    assert re.search(r"PROBLEM: .* does not fit jax 7.*thread_resources.*\n +fix: .*jax==", done.stdout)
