"""Intel's GPU compiler, for tests. As a script, it prints how many bytes a SPIR-V file spills."""

import json
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).parents[1] / "tools"


def run_checker(*arguments):
    command = [sys.executable, TOOLS / "check_kernels.py", "--json", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def compiled_kernels(*arguments):
    """What the compiler says of each kernel. None may be rejected."""
    checker = run_checker(*arguments)
    assert checker.returncode == 0, checker.stderr
    return [json.loads(line) for line in checker.stdout.splitlines()]


if __name__ == "__main__":
    print(max(kernel["spill_bytes"] for kernel in compiled_kernels(sys.argv[1])))
