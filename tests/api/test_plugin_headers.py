"""A plugin cannot need the core to build, so it carries copies of the core's headers."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("plugin", sorted(path.parent.name for path in ROOT.glob("plugins/*/CMakeLists.txt")))
def test_the_copies_are_equal(plugin):
    copies = ROOT / "plugins" / plugin / "native/include/tenon"
    assert (copies / "driver.h").is_file()
    for copy in copies.iterdir():
        assert copy.read_text() == (ROOT / "core/include/tenon" / copy.name).read_text()
