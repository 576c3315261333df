import os
import textwrap

import pytest

from jax_tenon.tools.cli.main import main


@pytest.fixture
def tenon(capsys):
    """Runs `tenon conformance`, and returns its status and all that it printed."""

    def run(*arguments):
        try:
            status = main(["conformance", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Changes how the compiler reads operations, in the processes that the test starts."""

    def plant(**readers):
        folder = tmp_path / "planted"
        folder.mkdir()
        source = """
            import os

            if os.environ.get("JAX_PLATFORMS") == "tenon_cpu":
                import jax_tenon.compiler.compilation
                from jax_tenon.compiler.frontend.reader import READERS
            """
        lines = [f"    READERS['stablehlo.{op}'] = {reader}\n" for op, reader in readers.items()]
        (folder / "sitecustomize.py").write_text(textwrap.dedent(source) + "".join(lines))
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        monkeypatch.setenv("TENON_CACHE", "off")

    return plant
