import os
import subprocess
import sys
import textwrap

import jax
import pytest


@pytest.fixture(autouse=True)
def _runs_on_tenon():
    assert "tenon" in jax.devices()[0].client.platform_version


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in a new process, requires success, and returns the finished process."""

    def run(script, *arguments, **environment):
        path = tmp_path / "script.py"
        path.write_text("import jax, jax.numpy as jnp, numpy as np\n" + textwrap.dedent(script))
        done = subprocess.run(
            [sys.executable, path, *arguments],
            env={**os.environ, "JAX_PLATFORMS": "", **environment},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
