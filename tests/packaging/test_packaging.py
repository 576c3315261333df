"""The packages' metadata agrees with itself, and with what is tested."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from jax_tenon.jax_bridge.version_check import NEWEST_TESTED

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))


def pyproject(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())


def requirements(project):
    return {each.name: each.specifier for each in map(Requirement, project["dependencies"])}


CORE = pyproject(".")["project"]


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_takes_the_core_of_its_release_up_to_the_next_major_version(plugin):
    project = pyproject(f"plugins/{plugin}")["project"]
    assert project["name"] == f"jax-tenon-{plugin}"
    assert project["requires-python"] == CORE["requires-python"]
    assert requirements(project)["jax-tenon"] == f">={CORE['version']},<{Version(CORE['version']).major + 1}"
    if plugin != "template":  # whose version is a vendor's first
        assert project["version"] == CORE["version"]


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_holds_back_nothing_that_a_later_core_may_need(plugin):
    own = requirements(pyproject(f"plugins/{plugin}")["project"])
    for name in own.keys() & requirements(CORE).keys():
        assert {each.operator for each in own[name]} <= {">="}, name


@pytest.mark.parametrize("plugin", PLUGINS)
def test_building_a_plugin_looks_for_none_of_our_names_in_an_index(plugin):
    assert "tenon" not in str(pyproject(f"plugins/{plugin}")["build-system"]["requires"])


@pytest.mark.parametrize("package", ["jax", "jaxlib"])
def test_the_oldest_and_newest_jax_are_those_that_are_tested(package):
    lock = (ROOT / "tools/requirements.lock").read_text()
    tested = sorted(map(Version, re.findall(rf"^{package}==(\S+)", lock, re.M)))
    assert requirements(CORE)[package] == f">={tested[0]}"
    assert Version(NEWEST_TESTED) >= tested[-1]  # tools/check-demo installs it
    assert f"jax {tested[0]} to {NEWEST_TESTED}" in (ROOT / "README.md").read_text()
