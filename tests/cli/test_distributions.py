"""What Tenon reads from pip's records."""

import json
from importlib import metadata

import pytest

from jax_tenon.support import distributions


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [str(tmp_path)])

    def record(name, files=None, requires=(), direct_url=None):
        folder = tmp_path / f"{name}-1.2.dist-info"
        folder.mkdir()
        fields = [f"Name: {name}", "Version: 1.2", *(f"Requires-Dist: {x}" for x in requires)]
        (folder / "METADATA").write_text("\n".join(fields))
        (folder / "RECORD").write_text("".join(f"{x},sha256={y},1\n" for x, y in (files or {}).items()))
        for path, text in (files or {}).items():
            (tmp_path / path).write_text(text)
        if direct_url:
            (folder / "direct_url.json").write_text(json.dumps(direct_url))
        return metadata.PathDistribution(folder)

    return record


def test_an_extra_and_its_rival_are_reported_once(install):
    backend = install("backend", requires=['Kern.A>=1; extra == "a"', 'kern-b; extra == "b"'])
    install("kern_a", {"kern.py": "a"})
    assert not list(distributions.damaged_extras([backend]))
    install("kern_b", {"kern.py": "b"})
    (damage,) = distributions.damaged_extras([backend])
    assert "kern-a and kern-b cannot coexist" in damage.cause
    assert "pip uninstall kern-a kern-b" in damage.fix


def test_equal_files_and_clashes_of_strangers_are_no_problem(install):
    backend = install("backend", requires=['kern; extra == "a"', 'absent; extra == "b"'])
    install("kern", {"namespace.py": "same"})
    install("one", {"namespace.py": "same", "other.py": "1"})
    install("two", {"other.py": "2"})
    assert not list(distributions.damaged_extras([backend]))


def test_files_that_a_rival_took_with_it_are_missed(install, tmp_path):
    backend = install("backend", requires=['kern; extra == "a"'])
    install("kern", {"kern.py": "a"})
    (tmp_path / "kern.py").unlink()
    (damage,) = distributions.damaged_extras([backend])
    assert "kern.py" in damage.cause
    assert damage.fix.endswith("--no-deps kern==1.2")


@pytest.mark.parametrize(
    ("direct_url", "expected"),
    [
        (None, None),
        ({"url": "file:///my%20wheels/a.whl", "archive_info": {}}, "'/my wheels/a.whl'"),
        ({"url": "file:///clone", "dir_info": {"editable": True}}, "-e /clone"),
        (
            {"url": "file:///clone", "vcs_info": {"vcs": "git", "commit_id": "abc"}, "subdirectory": "a/b"},
            "'git+file:///clone@abc#subdirectory=a/b'",
        ),
    ],
)
def test_a_package_is_reinstalled_from_where_it_came(install, direct_url, expected):
    install("backend", direct_url=direct_url)
    assert distributions.origin("backend") == expected
