"""Every kind of kernel compiles for every instruction set, and AArch64's runs under QEMU."""

import cpu_aarch64
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import TARGETS, program_of
from jax import lax

from jax_tenon.executable.program import Copy, Launch, Repeat

_rng = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    """Small whole numbers, so that every order of summing gives the same result."""
    return _rng.integers(-3, 4, shape).astype(dtype)


def recurrence(a, xs):
    return lax.scan(lambda s, x: (jnp.clip(a @ s + x, -5, 5),) * 2, xs[0], xs)[1]


def pool(x):
    return lax.reduce_window(x, np.int8(-128), lax.max, (3, 3), (1, 2), "SAME")


CASES = {
    "product": (lambda a, b: jax.nn.relu(a.T @ b), whole(300, 77), whole(300, 131)),
    "integer product": (
        lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.int32),
        whole(50, 92, dtype=np.int8),
        whole(92, 70, dtype=np.int8),
    ),
    "streamed": (lambda x, w: x @ w, whole(1, 333), whole(333, 701, dtype=jnp.bfloat16)),
    "rows": (lambda x: jnp.cumsum(x - x.max(1, keepdims=True), 1).sum(0), whole(301, 517)),
    "convolution": (lambda x, k: lax.conv(x, k, (2, 1), "SAME"), whole(2, 5, 19, 23), whole(17, 5, 3, 3)),
    "transpose": (lambda x: x.transpose(2, 1, 0) + 1, whole(45, 3, 67)),
    "pool": (pool, whole(90, 301, dtype=np.int8)),
    "indexing": (lambda x, i: x.at[i].add(x[-i]), whole(9, 21), whole(40, dtype=np.int32)),
    "sort": (lambda x: (jnp.sort(x), *lax.top_k(x, 3), x.argmax(1)), whole(5, 203)),
    "loop": (recurrence, whole(5, 5), whole(30, 5)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_compiles(case, target):
    machine = 183 if "neon" in target else 62  # ELF's numbers for AArch64 and x86-64
    objects = program_of(*CASES[case], target=target).objects
    assert {(code[:4], code[18]) for code in objects} == {(b"\x7fELF", machine)}


def emulate(program, steps, memory, run):
    for step in steps:
        if isinstance(step, Launch):
            after = run(program.objects, step.kernel, [memory[i] for i in step.arguments], step.grid[0])
            for slot, array in zip(step.arguments, after):
                memory[slot] = array
        elif isinstance(step, Copy):
            memory[step.target] = memory[step.source].copy()
        else:
            assert isinstance(step, Repeat)
            for _ in range(step.count):
                emulate(program, step.body, memory, run)


def check_on_aarch64(program, arguments, results):
    memory = [np.frombuffer(slot.constant or bytes(slot.size), np.uint8) for slot in program.slots]
    for parameter, argument in zip(program.parameters, arguments):
        memory[parameter.slot] = np.frombuffer(argument.tobytes(), np.uint8)
    emulate(program, program.steps, memory, cpu_aarch64.run)
    for output, expected in zip(program.outputs, results, strict=True):
        np.testing.assert_array_equal(memory[output.slot].view(expected.dtype), np.ravel(expected))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_aarch64_agrees_with_the_host(case):
    function, *arguments = CASES[case]
    program = program_of(function, *arguments, target="neon")
    check_on_aarch64(program, arguments, jax.tree.leaves(jax.jit(function)(*arguments)))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 50])
@pytest.mark.parametrize(
    "types", ["uint8 int8 int32", "int8 uint8 int32", "uint8 uint8 int32", "bfloat16 bfloat16 float32"]
)
def test_arms_dot_instructions_are_exact(types, rows):
    left, right, wide = map(jnp.dtype, types.split())
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (rows, 91)).astype(left), rng.integers(-128, 128, (91, 70)).astype(right)
    program = program_of(
        lambda a, b: lax.dot(a, b, preferred_element_type=wide), a, b, target="neon with i8mm"
    )
    check_on_aarch64(program, (a, b), [a.astype(wide) @ b.astype(wide)])
