"""Runs AArch64 kernels through the real driver, cross-compiled and under QEMU."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from jax_tenon.runtime.driver import DriverError, Status

ROOT = Path(__file__).parents[3]


@functools.cache
def runner_command():
    tool = [ROOT / "tools/native/aarch64-runner"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for its cmake and ninja
    return subprocess.check_output(tool, env=os.environ | {"PATH": path}, text=True).splitlines()


def run(objects, name, arrays, tasks=1, workers=1):
    """Returns the arrays as the kernel left its copies of them."""
    arrays = [np.asarray(array) for array in arrays]
    with tempfile.TemporaryDirectory() as folder:
        object_files = [Path(folder, f"{index}.o") for index in range(len(objects))]
        array_files = [Path(folder, f"{index}.bin") for index in range(len(arrays))]
        for path, data in zip(object_files + array_files, [*objects, *(a.tobytes() for a in arrays)]):
            path.write_bytes(data)
        command = [*runner_command(), name, str(tasks), str(workers), *object_files, "--", *array_files]
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
        if result.returncode:
            raise DriverError(
                "launch", Status.INTERNAL, result.stderr or f"the runner ended with {result.returncode}"
            )
        return [
            np.frombuffer(bytearray(path.read_bytes()), array.dtype).reshape(array.shape)
            for path, array in zip(array_files, arrays)
        ]
