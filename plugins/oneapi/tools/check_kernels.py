"""Validates SPIR-V and compiles it with Intel's GPU compiler. It needs no GPU.

    python plugins/oneapi/tools/check_kernels.py FILE_OR_FOLDER...
    python plugins/oneapi/tools/check_kernels.py --run COMMAND...

`--run` checks every module that Tenon compiles while COMMAND runs.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

SPIRV_MAGIC = (0x07230203).to_bytes(4, "little")
# As the driver passes them to `zeModuleCreate`.
BUILD_OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required"
LOG_CHARACTERS = 2000
# Triton uses it, for vectors of any length.
ANY_VECTOR_EXTENSION = b"SPV_INTEL_vector_compute\0"


@dataclasses.dataclass(frozen=True)
class Kernel:
    module: str
    name: str
    has_dpas: bool
    spill_bytes: int
    private_bytes: int
    registers: int
    simd_width: int
    local_bytes: int  # declared in the kernel; a launch may add more

    def __str__(self) -> str:
        return (
            f"{self.module}  {self.name}  dpas={self.has_dpas:d} spill={self.spill_bytes} "
            f"private={self.private_bytes} registers={self.registers} simd={self.simd_width} "
            f"local={self.local_bytes}"
        )


class Rejected(Exception):
    pass


def run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    log = done.stdout + done.stderr
    # The compiler reports a call of an unknown function in its log, and may still succeed.
    if done.returncode or "error:" in log:
        raise Rejected(f"{Path(command[0]).name} ended with {done.returncode}: {log[:LOG_CHARACTERS]}")


def check(module: Path, tools: Path, chip: str) -> list[Kernel]:
    if ANY_VECTOR_EXTENSION in module.read_bytes():
        print(f"{module.name} is not validated: spirv-val does not know its vectors", file=sys.stderr)
    else:
        run(tools / "spirv-tools/bin/spirv-val", module)
    with tempfile.TemporaryDirectory() as folder:
        binary, info = Path(folder, "binary"), Path(folder, "info")
        run(tools / "igc_compile", module, binary, BUILD_OPTIONS, chip)
        run(
            "objcopy",
            "-I",
            "elf64-little",
            "--dump-section",
            f".ze_info={info}",
            binary,
            Path(folder, "copy"),
        )
        kernels = read_kernels(module.name, info.read_text())
    if not kernels:
        raise Rejected("it has no kernel")
    return kernels


def read_kernels(module: str, info: str) -> list[Kernel]:
    """`info` is the binary's `.ze_info` section, which is YAML and leaves out what is zero or false."""
    section = re.search(r"^kernels:\n((?: .*\n)*)", info, re.MULTILINE)
    kernels = []
    for entry in re.split(r"^  - ", section[1] if section else "", flags=re.MULTILINE)[1:]:
        fields = dict(reversed(re.findall(r"(\w+): +(\S+)", entry)))
        if fields["name"] == "Intel_Symbol_Table_Void_Program":
            continue
        kernels.append(
            Kernel(
                module,
                fields["name"],
                has_dpas=fields.get("has_dpas") == "true",
                spill_bytes=int(fields.get("spill_size", 0)),
                private_bytes=int(fields.get("private_size", 0)),
                registers=int(fields["grf_count"]),
                simd_width=int(fields["simd_size"]),
                local_bytes=int(fields.get("slm_size", 0)),
            )
        )
    return kernels


def distinct_modules(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the SPIR-V files in it."""
    found: dict[bytes, Path] = {}
    for path in paths:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            content = file.read_bytes()
            if file == path or content.startswith(SPIRV_MAGIC):
                found.setdefault(content, file)
    return list(found.values())


def report(modules: list[Path], chip: str, as_json: bool, forbid_spills: bool) -> int:
    if not modules:
        sys.exit("There is no SPIR-V module to check.")
    installer = subprocess.run([Path(__file__).with_name("install-igc")], stdout=subprocess.PIPE, text=True)
    if installer.returncode:
        sys.exit("Intel's GPU compiler could not be set up.")
    kernels: list[Kernel] = []
    rejected = 0
    for module in modules:
        try:
            compiled = check(module, Path(installer.stdout.strip()), chip)
        except Rejected as error:
            rejected += 1
            print(f"{module} is rejected: {error}", file=sys.stderr)
            continue
        kernels += compiled
        for kernel in compiled:
            print(json.dumps(dataclasses.asdict(kernel)) if as_json else kernel, flush=True)
    spilling = sum(kernel.spill_bytes > 0 for kernel in kernels)
    print(
        f"{len(modules)} modules, {rejected} rejected; {len(kernels)} kernels, {spilling} spill",
        file=sys.stderr,
    )
    return int(rejected > 0 or (forbid_spills and spilling > 0))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, metavar="FILE_OR_FOLDER")
    parser.add_argument("--chip", choices=("b70", "a770", "iris_xe"), default="b70")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each kernel")
    parser.add_argument("--no-spills", action="store_true", help="fail if a kernel spills registers")
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="the command, and its arguments")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as dumps:
        try:
            if arguments.run:
                environment = os.environ | {"TENON_DUMP_DIR": dumps}
                subprocess.run(arguments.run, env=environment, stdout=sys.stderr, check=True)
            modules = distinct_modules([*arguments.paths, Path(dumps)])
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(str(error))
        return report(modules, arguments.chip, arguments.json, arguments.no_spills)


if __name__ == "__main__":
    sys.exit(main())
