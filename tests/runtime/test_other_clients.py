"""The PJRT library, from C and from pypjrt."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "c_client"
ANSWER = "11 42 93 164\n"


def run(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture(scope="module")
def library():
    return Path(run(sys.executable, "-m", "jax_tenon.tools.cli.main", "library", "tenon_cpu").strip())


def build(source, folder):
    headers = importlib.metadata.distribution("xla-cpu-pjrt").locate_file("xla_plugins/xla_cpu_pjrt/include")
    run("cc", "-Wall", "-Werror", "-isystem", headers, source, "-o", folder / source.stem, "-ldl")
    return folder / source.stem


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return build(EXAMPLE / "client.c", tmp_path_factory.mktemp("client"))


@pytest.mark.parametrize("name", ["r", "zml", "gomlx"])
def test_the_calls_of_real_clients(library, tmp_path, name):
    assert run(build(Path(__file__).with_name("replay_clients.c"), tmp_path), library, name) == "replayed\n"


def moved(library, folder, **settings):
    """A copy of the library's folder, with other settings."""
    copy = shutil.copytree(library.parent, folder) / library.name
    path = Path(f"{copy}.conf")
    for key, value in settings.items():
        path.write_text(re.sub(f"(?m)^{key}=.*", f"{key}={value}", path.read_text()))
    return copy


def test_c_compiles_and_saves_and_then_needs_no_python(client, library, tmp_path):
    saved = tmp_path / "saved"
    assert run(client, library, EXAMPLE / "program.mlir", saved) == ANSWER
    alone = moved(library, tmp_path / "alone", python=tmp_path / "no-python")
    assert run(client, alone, saved) == ANSWER
    assert "Compiling needs Python" in run(client, alone, EXAMPLE / "program.mlir", status=1)
    other = moved(library, tmp_path / "other", compiler="other")
    errors = run(client, other, saved, status=1)
    assert "saved by another version" in errors
    assert "Run `tenon library cpu` again" in errors


def test_c_uses_a_driver_in_an_extension_module(client):
    library = run(sys.executable, "-m", "jax_tenon.tools.cli.main", "library", "tenon_template").strip()
    assert run(client, library, EXAMPLE / "program.mlir") == ANSWER


FALLING_BACK = """#!{python}
import sys
from jax_tenon.runtime import compiler_process
from jax_tenon.runtime import disk_cache
usual = disk_cache._compile
disk_cache._compile = lambda *arguments: usual(*arguments)._replace(temporary=True)
del sys.argv[1:4]
compiler_process.main()
"""


def test_a_fallback_is_used_but_not_cached(client, library, tmp_path, monkeypatch):
    python, cache = tmp_path / "python", tmp_path / "cache"
    python.write_text(FALLING_BACK.format(python=sys.executable))
    python.chmod(0o700)
    monkeypatch.setenv("TENON_CACHE", "on")
    monkeypatch.setenv("TENON_CACHE_DIR", str(cache))
    for setting in ("TENON_VERIFY", "TENON_DUMP_DIR"):  # each turns the cache off
        monkeypatch.delenv(setting, raising=False)
    assert run(client, moved(library, tmp_path / "copy", python=python), EXAMPLE / "program.mlir") == ANSWER
    assert not list(cache.glob("*.tenon"))
    assert run(client, library, EXAMPLE / "program.mlir") == ANSWER
    assert list(cache.glob("*.tenon"))


# Prints how many compilers have started, after each step.
SESSION = """
import os, signal, sys, pypjrt
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

client, log = pypjrt.Client.create(pypjrt.Plugin(sys.argv[1])), Path(sys.argv[2])
text = Path(sys.argv[3]).read_text()
compile = lambda n: client.compile(text.replace("4x", f"{n}x"))
started = lambda: [int(pid) for pid in log.read_text().split()]

reader, writer = os.pipe()
os.set_inheritable(writer, True)
compile(1), compile(2)
os.close(writer)
assert os.read(reader, 1) == b""
try:
    client.compile("nonsense")
except Exception as error:
    assert "not valid StableHLO" in str(error)
compile(3)
print(len(started()))

os.kill(started()[0], signal.SIGKILL)
compile(4)
print(len(started()), flush=True)

if not (child := os.fork()):
    compile(5)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
compile(6)
print(len(started()))

with ThreadPoolExecutor(2) as pool:
    list(pool.map(compile, range(7, 17)))
print(len(started()) <= 4)
"""


def test_one_compiler_serves_a_client_until_it_dies(library, tmp_path):
    python, log = tmp_path / "python", tmp_path / "log"
    python.write_text(f'#!/bin/sh\necho $$ >> "{log}"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o700)
    copy = moved(library, tmp_path / "copy", python=python)
    assert run(sys.executable, "-c", SESSION, copy, log, EXAMPLE / "program.mlir").split() == [
        "1",
        "2",
        "3",
        "True",
    ]


def test_a_compiler_that_dies_at_once_is_an_error(client, library, tmp_path):
    copy = moved(library, tmp_path / "copy", python=shutil.which("false"))
    assert "ended with no reply" in run(client, copy, EXAMPLE / "program.mlir", status=1)


def test_a_version_1_file_is_rebuilt(client, library):
    assert run(client, library, Path(__file__).parent / "data" / "version1.tenon") == ANSWER


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("add %product, %x :", "add %product :", "not valid StableHLO"),
        (
            "add %product, %x : tensor<4xf32>",
            "custom_call @mine(%x) {api_version = 4 : i32, backend_config = {}}"
            " : (tensor<4xf32>) -> tensor<4xf32>",
            "No FFI handler is registered for mine",
        ),
    ],
)
def test_errors_name_their_cause(client, library, tmp_path, old, new, expected):
    program = tmp_path / "program.mlir"
    program.write_text((EXAMPLE / "program.mlir").read_text().replace(old, new))
    assert expected in run(client, library, program, status=1)


def test_a_library_without_its_settings_says_so(client, library, tmp_path):
    assert "tenon library" in run(client, shutil.copy(library, tmp_path), EXAMPLE / "program.mlir", status=1)


def test_pypjrt_finds_no_failure(library, tmp_path):
    run(sys.executable, "-m", "pypjrt.conform", library, "--json", tmp_path / "report.json")
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    results = {check["id"]: check["result"] for check in checks}
    assert "fail" not in results.values()
    for name in ("compile.deserialize_and_load", "topology.client_free_compile", "execute.single_device"):
        assert results[name] == "pass"
