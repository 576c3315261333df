import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def tenon():
    """Runs the command in a folder, with none of the caller's settings."""

    def run(folder, *arguments, **settings):
        kept = {k: v for k, v in os.environ.items() if not k.upper().startswith(("TENON_", "JAX_"))}
        return subprocess.run(
            [sys.executable, "-m", "jax_tenon.tools.cli.main", *map(str, arguments)],
            cwd=folder,
            env=kept | {"TENON_CACHE_DIR": str(folder / "cache")} | settings,
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run
