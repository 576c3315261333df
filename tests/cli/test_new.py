"""`tenon new`. tools/wheels/test-guide installs and runs what it writes."""

import ast
import errno
import os
import re
import tomllib
from pathlib import Path

import pytest

from jax_tenon.tools.cli.main import main

TEMPLATE = Path(__file__).parents[2] / "plugins/template"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "camel"), [("acme", "Acme"), ("my_chip2", "MyChip2"), ("class", "Class")])
def test_everything_is_renamed(name, camel, capsys):
    assert main(["new", name]) == 0
    assert f"pip install ./{name}" in capsys.readouterr().out
    assert os.listdir() == [name]
    for path in filter(Path.is_file, Path(name).rglob("*")):
        assert "template" not in f"{path} {path.read_text()}".lower()
        if path.suffix == ".py":
            ast.parse(path.read_text())

    project = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]
    assert project["name"] == f"jax-tenon-{name}"
    assert project["entry-points"]["jax_tenon.backends"] == {name: f"jax_tenon_{name}:{camel}Backend"}
    assert f"class {camel}Backend" in Path(name, f"src/jax_tenon_{name}/__init__.py").read_text()
    assert Path(name, f"tests/test_{name}.py").is_file()
    assert Path(name, "tools/ci").stat().st_mode & 0o100
    assert not Path(name, "README.md").stat().st_mode & 0o111
    header = "native/include/tenon/driver.h"
    assert Path(name, header).read_text() == (TEMPLATE / header).read_text()


def test_a_name_may_contain_the_word_that_is_replaced():
    assert main(["new", "template2"]) == 0
    assert 'name = "template2"' in Path("template2/src/jax_tenon_template2/__init__.py").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Acme", "lower-case.*as in acme"),
        ("my-chip", "as in my_chip"),
        ("my__chip_", "as in my_chip"),
        ("2fast", "a letter first"),
        ("", "cannot name a backend"),
        ("../acme", "cannot name a backend"),
        ("acme\n", "cannot name a backend"),
        ("é", "ASCII"),
        ("a" * 41, "at most 40"),
        ("tenon_acme", "the name acme"),
        ("cpu", "taken by jax.tenon.cpu"),
    ],
)
def test_bad_names(name, message, capsys):
    assert main(["new", name]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not os.listdir()


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_what_exists_is_kept(make, capsys):
    make(Path("acme"))
    before = os.lstat("acme")
    assert main(["new", "acme"]) == 2
    assert "already exists" in capsys.readouterr().err
    assert os.lstat("acme") == before


def test_a_failure_leaves_nothing(monkeypatch, capsys):
    write_text = Path.write_text

    def fill_the_disk(path, text, **options):
        if path.name == "compiler.py":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_text(path, text, **options)

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert main(["new", "acme"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert not os.listdir()


def test_the_source_is_under_400_lines():
    """Every line, blank or not, of all but the tests, the README, the licence and the copy of driver.h."""
    assert main(["new", "acme"]) == 0
    left_out = {"test_acme.py", "README.md", "LICENSE", "driver.h"}
    files = [path for path in Path("acme").rglob("*") if path.is_file() and path.name not in left_out]
    assert 0 < sum(len(path.read_text().splitlines()) for path in files) < 400
