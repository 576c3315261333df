"""What the core offers every backend: reading a target, driving Triton, and loading a library."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from jax_tenon import TenonError, target_fields
from jax_tenon.tuning import TritonCompiler

ROOT = Path(__file__).parents[2]


def test_a_target_gives_back_its_fields():
    choose = random.Random(0)
    for count in range(20):
        fields = {f"key{n}": "".join(choose.choices("a1=+,. ", k=choose.randrange(5))) for n in range(count)}
        assert target_fields(";".join(f"{key}={value}" for key, value in fields.items())) == fields


def test_a_bad_target_is_named():
    with pytest.raises(TenonError, match="'chip=a;units' is not of the form"):
        target_fields("chip=a;units")
    with pytest.raises(TenonError, match=r"no field 'units'\. It has: chip"):
        target_fields("chip=a")["units"]


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TRITON_INTERPRET": "1", "ACME_DUMP": "1", "HOME": "here"})
    return os.environ


def test_triton_gets_none_of_its_settings_and_leaves_no_cache(environment):
    with TritonCompiler(ignored_settings=("ACME_",)):
        assert environment.keys() & {"HOME", "TRITON_INTERPRET", "ACME_DUMP"} == {"HOME"}
        assert Path(environment["TRITON_CACHE_DIR"]).is_dir()
    assert not Path(environment["TRITON_CACHE_DIR"]).exists()


def install(folder, wheel, package="triton"):
    (folder / package).mkdir(parents=True, exist_ok=True)
    (folder / package / "__init__.py").touch()
    (info := folder / f"{wheel.replace('-', '_')}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {wheel}\nVersion: 1\n")
    (info / "RECORD").write_text(f"{package}/__init__.py,,\n")


@pytest.mark.usefixtures("environment")
def test_a_failure_names_wheels_of_triton_only_if_they_overlap(tmp_path, monkeypatch):
    install(tmp_path / "hidden", "triton-other")
    install(tmp_path / "site", "triton")
    install(tmp_path / "site", "jax-triton", package="jax_triton")
    monkeypatch.syspath_prepend(tmp_path / "hidden")
    monkeypatch.syspath_prepend(tmp_path / "site")
    with pytest.raises(ImportError), TritonCompiler():
        raise ImportError("no intel")

    install(tmp_path / "site", "triton-xpu")
    os.utime(tmp_path / "site", (0, 0))  # a folder's listing is cached until its time changes
    with TritonCompiler():
        pass
    with pytest.raises(TenonError, match=r"pip uninstall triton triton-xpu`.*no intel"), TritonCompiler():
        raise ImportError("no intel")


LOADING = r"""
#include <cassert>
#include "tenon/loader.h"
using namespace tenon::driver;

namespace vendor {
enum class Result : int {};
void Check(Result result, const char* name) {
  if (result != Result{}) Meaning{TENON_INTERNAL, "It failed"}.Throw(name, std::to_string(int(result)));
}
}

int main(int, char** files) {
  const auto lacks = [](const std::string& name) { return Error(TENON_UNAVAILABLE, "No " + name); };
  const SharedLibrary absent("libabsent.so", lacks), broken(files[1], lacks), libc("libc.so.6", lacks);
  assert(!absent.is_open() && absent.is_absent() && libc.is_open() && !libc.is_absent());
  assert(!broken.is_open() && !broken.is_absent() && broken.failure().starts_with(files[1]));

  Function<vendor::Result, int> present{"abs"}, missing{"tenon_missing"};
  libc.Find(present);
  assert(Guard([&] { present(0); }) == TENON_OK);
  assert(Guard([&] { present(-7); }) == TENON_INTERNAL && last_error == "It failed (abs returned 7).");
  assert(Guard([&] { libc.Find(missing); }) == TENON_UNAVAILABLE && last_error == "No tenon_missing");
}
"""


@pytest.mark.slow
def test_the_loader_tells_absent_from_broken_and_checks_calls(tmp_path):
    program, broken = tmp_path / "program", tmp_path / "libbroken.so"
    broken.touch()
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-I", ROOT / "core/include", "-xc++", "-"]
    subprocess.run([*command, "-o", program, "-ldl"], input=LOADING, text=True, check=True)
    subprocess.run([program, broken], check=True)
