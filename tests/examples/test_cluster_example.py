"""Both ends of examples/on_cluster.py's calls, joined without Ray. The script itself checks them with it."""

import bdb
import io
import logging
import pickle
import sys
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest


@pytest.fixture
def call(monkeypatch):
    """Runs a function to its end with `typed` waiting for it, and then plays back its events."""
    from cluster import decorator, worker

    def run(function, *arguments, typed=(), post_mortem=False):
        far = worker.Worker(pickle.dumps)
        for line in [*(f"{line}\n" for line in typed), ""]:
            far.reply(line)
        work = pickle.dumps((function, arguments, {}))
        with monkeypatch.context() as patches:
            patches.setattr(logging.root, "handlers", [])
            far.run(worker.Call(work, {}, {}, {"remote": logging.INFO}, post_mortem))
        monkeypatch.setattr(sys, "stdin", io.StringIO())
        return decorator.play_back(far.next_events, lambda line: None)

    return run


def chatty(count):
    print("first")
    jax.jit(lambda x: jax.debug.print("traced {}", x))(count)
    print("aside", file=sys.stderr)
    logging.getLogger("remote").info("holding %s", threading.Lock())
    logging.getLogger("remote").debug("too fine")
    return {"squares": jnp.arange(count) ** 2}


def assorted():
    return {"z": np.ma.array([1, 2], mask=[0, 1]), 0: types.SimpleNamespace(x=jnp.ones(2)), "a": np.int8(3)}


def pausing(count):
    breakpoint()
    return count


def dividing(numerator):
    return numerator / 0


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raising_what_cannot_be_unpickled():
    raise NeedsTwoArguments(1, 2)


def raising_what_cannot_be_pickled():
    raise ValueError(threading.Lock())


def test_the_result_streams_and_logs_come_back(call, capsys, caplog):
    squares = call(chatty, 3)["squares"]
    assert type(squares) is np.ndarray and squares.tolist() == [0, 1, 4]
    assert capsys.readouterr() == ("first\ntraced 3\n", "aside\n")
    (record,) = caplog.records
    assert (record.name, record.levelname, record.funcName) == ("remote", "INFO", "chatty")
    assert record.getMessage().startswith("holding <unlocked")


def test_only_the_arrays_of_jax_change_on_the_way(call):
    result = call(assorted)
    assert list(result) == ["z", 0, "a"]
    assert result["z"].tolist() == [1, None] and type(result["a"]) is np.int8
    assert type(result[0].x) is np.ndarray and result[0].x.tolist() == [1, 1]


def test_a_random_key_comes_back_usable(call):
    assert jax.random.bits(call(jax.random.key, 5)) == jax.random.bits(jax.random.key(5))


def test_a_decorator_without_brackets_says_so(call):
    from cluster.decorator import on_cluster

    with pytest.raises(TypeError, match="brackets"):
        on_cluster(assorted)


def test_an_error_keeps_its_type_and_traceback(call):
    with pytest.raises(ZeroDivisionError) as caught:
        call(dividing, 1)
    assert "return numerator / 0" in str(caught.value.__cause__)
    with pytest.raises(SystemExit, match="7"):
        call(sys.exit, 7)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (raising_what_cannot_be_unpickled, "NeedsTwoArguments: 1 and 2"),
        (raising_what_cannot_be_pickled, "ValueError: <unlocked"),
    ],
)
def test_an_error_that_cannot_travel_comes_as_text(call, function, text):
    with pytest.raises(Exception, match=text) as caught:
        call(function)
    assert caught.typename == "WorkerError"


def test_the_debugger_reads_and_changes_variables(call, capsys):
    assert call(pausing, 21, typed=["p count * 2", "count = 5", "continue"]) == 5
    assert "(Pdb) 42\n" in capsys.readouterr().out


def test_the_end_of_input_ends_the_debugger(call):
    with pytest.raises(bdb.BdbQuit):
        call(pausing, 1)


def test_quitting_opens_no_post_mortem(call, capsys):
    with pytest.raises(bdb.BdbQuit):
        call(pausing, 1, typed=["quit"], post_mortem=True)
    assert capsys.readouterr().out.count("(Pdb)") == 1


def test_post_mortem_opens_where_the_error_was_raised(call, capsys):
    with pytest.raises(ZeroDivisionError):
        call(dividing, 17, typed=["p numerator", "continue"], post_mortem=True)
    assert "(Pdb) 17\n" in capsys.readouterr().out


def test_a_reply_arrives_before_more_events_are_asked_for(call, monkeypatch):
    """Ray may run calls out of order. Here one runs only when it is waited for."""
    from cluster import decorator

    heard, batches = [], iter([lambda: [("read", None)], lambda: [("result", pickle.dumps(heard))]])
    ray = mock.MagicMock(get=lambda pending: pending())
    actor = ray.remote().options().remote()
    actor.next_events.remote = lambda: next(batches)
    actor.reply.remote = lambda line: lambda: heard.append(line)
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setitem(sys.modules, "ray.cloudpickle", ray.cloudpickle)
    monkeypatch.setattr(sys, "stdin", io.StringIO("continue\n"))
    assert decorator.run_in_new_process(None, {}, 1) == ["continue\n"]
