"""How a user's kernel is sent to the child, keyed and checked. All of it runs in this process."""

import functools
import inspect
import linecache
import pickle
import threading
from os import environ

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jax_tenon import TenonError
from jax_tenon.tools.autotune.kernels.inputs import fresh_like, on_host
from jax_tenon.tools.autotune.kernels.listing import listing
from jax_tenon.tools.autotune.kernels.parameters import Parameters
from jax_tenon.tools.autotune.kernels.pickling import pickle_functions, remember_source
from jax_tenon.tools.autotune.kernels.place import place_of
from jax_tenon.tools.autotune.kernels.task import Task, interpreter_of
from jax_tenon.tools.autotune.kernels.triton_memory import GUARD_BYTES, blocks_for, read_blocks

X = np.linspace(1, 2, 16, dtype=np.float32)
CELL = """
import functools, jax, threading, xml.sax.saxutils
UNUSED, POWER = threading.Lock(), 3

def power(x, n):
    return x * power(x, n - 1) if n else 1

@functools.partial(jax.jit, static_argnames="more")
def kernel(x, *, more=0):
    return power(x, POWER + more) + len(xml.sax.saxutils.escape("<"))
"""


@pytest.fixture(autouse=True)
def _default_device():
    before = jax.config.jax_default_device
    yield
    jax.config.update("jax_default_device", before)


def run_cell(text, file="<cell 1>"):
    """As a notebook does."""
    remember_source(file, text.splitlines(keepends=True))
    exec(compile(text, file, "exec"), scope := {"__name__": "__main__"})
    return scope["kernel"]


def fault(kernel, reference, candidate=None, space=None, tolerance=None, make=None, allows_source=False):
    parameters = Parameters.of(kernel, space or {}, allows_source)
    examples = on_host(make(np.random.default_rng(0)) if make else [X])
    place = place_of()._replace(interpreter=interpreter_of(kernel, parameters, examples))
    task = Task(pickle_functions((kernel, reference, make), "kernel"), examples, parameters, tolerance, place)
    expected = task.expected()
    return task.fault(task.build(candidate or {}).results(), expected)


def test_a_notebooks_function_is_pickled_with_its_source_and_only_the_globals_that_it_reads():
    packed = pickle_functions(run_cell(CELL), "kernel")
    del linecache.cache["<cell 1>"]
    copy = pickle.loads(packed)
    assert copy(2, more=1) == 20 and "UNUSED" not in copy.__globals__
    assert "POWER + more" in inspect.getsource(copy)


LOCK = threading.Lock()


def locked(x):
    with LOCK:
        return x


def test_a_function_that_cannot_be_pickled_is_imported_if_it_can_be():
    assert pickle.loads(pickle_functions(lambda: locked, "kernel"))() is locked


def test_a_local_class_is_pickled_by_value():
    class Sizes:
        block = 8

    assert pickle.loads(pickle_functions(lambda: Sizes.block, "kernel"))() == 8


def test_a_modules_function_is_pickled_as_it_was_loaded(monkeypatch):
    packed = pickle_functions(run_cell, "kernel")
    monkeypatch.delitem(globals(), "run_cell")
    assert pickle.loads(packed)("kernel = 7") == 7


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(TenonError, match=r"child process.*lock"):
        pickle_functions(lambda: lock, "kernel")


@pytest.mark.parametrize("edit", [("(), 3", "(), 4"), ("else 1", "else 2"), ("more=0", "more=1")])
def test_the_key_follows_helpers_and_values_but_not_the_cell(edit):
    original = listing(run_cell(CELL), "kernel")
    assert original == listing(run_cell("\n\n" + CELL, "<cell 2>"), "kernel")
    assert original != listing(run_cell(CELL.replace(*edit), "<cell 3>"), "kernel")


def test_the_key_sees_through_wrappers_and_tells_lambdas_and_arrays_apart():
    def adding(array):
        return jax.vmap(functools.partial(lambda x, y: x + y, y=array))

    one, two = (lambda x: x + 1), (lambda x: x + 2)
    assert listing(one, "kernel") != listing(two, "kernel")
    assert listing(adding(X), "kernel") == listing(adding(X.copy()), "kernel")
    assert listing(adding(X), "kernel") != listing(adding(X + 1), "kernel")


CLASSES = """
import dataclasses, enum

class Mode(enum.Enum):
    FAST = 1

class Base:
    SCALE = 2
    twice = staticmethod(lambda x: x + x)
    shift = property(lambda self: 3)

@dataclasses.dataclass
class Layer(Base):
    mode: Mode = Mode.FAST

def kernel(x):
    return Layer.twice(x) * Layer.SCALE + Layer().shift
"""


@pytest.mark.parametrize("edit", [("SCALE = 2", "SCALE = 4"), ("x + x", "x * x"), ("self: 3", "self: 5")])
def test_the_key_follows_classes_and_their_bases(edit):
    first, again, edited = (
        listing(run_cell(x), "kernel") for x in (CLASSES, CLASSES, CLASSES.replace(*edit))
    )
    assert first == again != edited


def test_the_environment_is_neither_listed_nor_sent(monkeypatch):
    def kernel(x):
        return x * int(environ.get("FACTOR", "1"))

    monkeypatch.setenv("UNRELATED", private := "private" * 2)
    assert private not in listing(kernel, "kernel") and private.encode() not in pickle_functions(
        kernel, "kernel"
    )


def test_a_memorised_answer_fails_on_fresh_inputs():
    assert fault(lambda x: 2 * x, lambda x: x + x) is None
    assert "right on the example inputs, but on fresh ones" in fault(lambda x: 2 * X, lambda x: x + x)


def test_a_tolerance_forgives_only_so_much():
    def rough(x):
        return x * 1.001

    assert "elements of result 0 are wrong" in fault(rough, jnp.abs)
    assert fault(rough, jnp.abs, tolerance=2e-3) is None
    assert "wrong" in fault(rough, jnp.abs, tolerance=1e-4)
    assert "wrong" in fault(lambda x: x * jnp.nan, jnp.abs, tolerance=0.5)
    assert "is float32[15], not float32[16]" in fault(lambda x: x[1:], jnp.abs, tolerance=0.5)


def test_inputs_with_a_structure_come_from_a_function():
    def symmetric(random):
        x = random.standard_normal((4, 4))
        return [x + x.T]

    assert fault(jnp.transpose, lambda x: x, make=symmetric) is None


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: x.nothing, "reference fails on .*AttributeError"),
        (lambda x: None, "must return an array"),
        (lambda x: np.full(16, np.nan), "no finite number"),
    ],
)
def test_a_bad_reference_is_blamed_and_not_the_kernel(reference, message):
    with pytest.raises(TenonError, match=message):
        fault(jnp.abs, reference)


def test_an_interpreted_candidate_cannot_enter_a_devices_search():
    def body(x, out):
        out[...] = x[...]

    def copy(x, *, interpret=False):
        return jax.jit(pl.pallas_call(body, x, interpret=True))(x) if interpret else x

    with pytest.raises(TenonError, match="Pallas's interpreter, whose times are not the device's"):
        fault(copy, jnp.abs, {"interpret": True}, {"interpret": [False, True]})


def test_an_emulator_has_a_name_of_its_own(monkeypatch):
    device = jax.devices("tenon_cpu")[0]
    real = place_of(device)
    monkeypatch.setenv("STANDIN_BACKEND", "cpu")
    posed = place_of(device)
    assert real.is_hardware and not posed.is_hardware and posed.name != real.name


def test_source_runs_only_after_the_opt_in_and_stays_on_the_device(tmp_path):
    mark = tmp_path / "ran"
    source = f"open({str(mark)!r}, 'w').close()\nkernel = lambda x: x"
    with pytest.raises(TenonError, match="only with run_generated_code=True"):
        fault(jnp.abs, jnp.abs, {"source": source})
    assert not mark.exists()
    assert fault(jnp.abs, jnp.abs, {"source": source}, allows_source=True) is None and mark.exists()
    on_host = "import jax\nkernel = lambda x: jax.pure_callback(abs, x, x)"
    with pytest.raises(TenonError, match="calls back to the host"):
        fault(jnp.abs, jnp.abs, {"source": on_host}, allows_source=True)


def test_fresh_inputs_differ_but_stay_valid():
    random, order = np.random.default_rng(0), np.random.default_rng(1).permutation(64)
    for example in (X, X.astype(ml_dtypes.bfloat16), np.zeros(8, np.float32)):
        fresh = fresh_like(example, random)
        assert fresh.dtype == example.dtype and (fresh > 0).all() and (fresh != example).any()
    fresh = fresh_like(order, random)
    assert sorted(fresh) == sorted(order) and (fresh != order).any()
    assert fresh_like(np.array([0, 3, 3, 9]), random).tolist() == [0, 3, 3, 9]


@pytest.mark.parametrize(
    ("block", "byte", "harm"),
    [
        (1, GUARD_BYTES, None),
        (0, GUARD_BYTES, "it changes input 0"),
        (0, GUARD_BYTES - 1, "it writes outside input 0"),
        (1, -GUARD_BYTES, "it writes outside result 0"),
    ],
)
def test_guards_show_where_a_kernel_with_bare_pointers_wrote(block, byte, harm):
    results = [np.array([-1, 0], np.int32)]
    blocks = blocks_for([X], results)
    assert (read_blocks(blocks, [X], results)[0][0] != results[0]).all()
    blocks[block][byte] ^= 1
    assert read_blocks(blocks, [X], results)[1] == harm
