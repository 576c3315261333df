"""Builds wrapped_driver.c."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def wrap_driver(inner, library, devices=0):
    options = [
        "-shared",
        "-fPIC",
        "-I",
        HERE / "../../core/include",
        f'-DINNER="{inner}"',
        f"-DDEVICES={devices}",
    ]
    # Linked to it, so that a backend still finds the other functions that its driver exports.
    options += ["-Wl,--no-as-needed", inner, f"-Wl,-rpath,{inner.parent}"]
    subprocess.run(["cc", HERE / "wrapped_driver.c", *options, "-ldl", "-o", library], check=True)
    return library
