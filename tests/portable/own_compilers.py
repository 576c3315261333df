"""Compilers that stand for a vendor's."""

from jax_tenon.codegen import CompilerCommand, PortableTarget

_STRICT = "-std=c11 -pedantic-errors"
_SANITIZED = "-fsanitize=undefined,float-cast-overflow -fno-sanitize-recover=all"

# The command, and the rest of the target.
COMPILERS = {
    "cc": (f"cc {_STRICT} -O1", {"language": "c", "cores": 3}),
    "unoptimised": (f"cc {_STRICT} -O0", {"language": "c", "cores": 3}),
    "sanitized": (f"cc {_STRICT} -O0 {_SANITIZED}", {"language": "c", "cores": 3}),
    "clang": (
        f"clang-19 {_STRICT} -O2",
        {"language": "c", "cores": 2, "vector_bytes": 16, "fma": True, "l1_bytes": 4096, "l2_bytes": 4096},
    ),
    "llvm": ("clang-19 -O1 -Wno-override-module", {"language": "llvm", "cores": 5, "vector_bytes": 16}),
}


def target_of(name):
    command, fields = COMPILERS[name]
    source = "{source}.c" if fields["language"] == "c" else "{source}.ll"
    compile = CompilerCommand(
        *command.split(), "-fPIC", "-shared", source, "-o", "{object}", "-lm", "-Wl,-z,defs"
    )
    return PortableTarget(compile=compile, **fields)
