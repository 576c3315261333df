"""Builds a task's C file for this very processor."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path


def build(source: Path, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "task.so")
        command = [os.environ.get("CC", "cc"), "-O3", "-march=native", "-shared", "-fPIC", *flags]
        subprocess.run([*command, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))
