"""The near end of a call: sends a function to a Ray worker, and plays back what it does there."""

from __future__ import annotations

import functools
import inspect
import linecache
import logging
import pickle
import sys
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec

import jax

from . import worker

# These change results, so the worker takes them from the caller.
JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_debug_nans",
)
Arguments = ParamSpec("Arguments")


class WorkerError(Exception):
    """The worker's traceback: the raised error's cause, or its replacement if it cannot be pickled."""


def on_cluster(
    *misplaced: NoReturn, post_mortem: bool = False, wait_seconds: float = 300, **resources: Any
) -> Callable[[Callable[Arguments, Any]], Callable[Arguments, Any]]:
    """Makes a function run on the Ray cluster that this process has joined. Arrays come back as NumPy's.

    `resources` are Ray's options for an actor, such as `num_gpus=1`. `wait_seconds` bounds the wait for a
    worker that has them. With `post_mortem`, an error opens the debugger where it was raised.
    """
    if misplaced:
        raise TypeError("Write @on_cluster() with its brackets, and give any options by name.")

    def decorate(function: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
        @functools.wraps(function)
        def call_remotely(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
            import ray.cloudpickle  # late, since local_ray() must come before Ray is imported

            if not ray.is_initialized():  # Ray would start itself, open to the network
                raise RuntimeError("Join a cluster first, with ray.init(ADDRESS) or `with local_ray():`.")
            code = getattr(inspect.unwrap(function), "__code__", None)
            call = worker.Call(
                work=ray.cloudpickle.dumps((function, arguments, keywords)),
                jax_settings={name: getattr(jax.config, name) for name in JAX_SETTINGS},
                sources={code.co_filename: linecache.getlines(code.co_filename)} if code else {},
                log_levels=log_levels(),
                post_mortem=post_mortem,
            )
            return run_in_new_process(call, {"num_cpus": 1} | resources, wait_seconds)

        return call_remotely

    return decorate


def log_levels() -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {x.name: x.level for x in loggers if isinstance(x, logging.Logger) and x.level}


def run_in_new_process(call: worker.Call, resources: dict[str, Any], wait_seconds: float) -> Any:
    import ray.cloudpickle

    ray.cloudpickle.register_pickle_by_value(worker)  # so that the cluster needs no copy of this folder
    # JAX picks its devices once, so a process that Ray reused could hold those of an earlier call.
    actor = ray.remote(worker.Worker).options(**resources, max_concurrency=2).remote(ray.cloudpickle.dumps)
    try:
        if not ray.wait([actor.started.remote()], timeout=wait_seconds)[0]:
            raise TimeoutError(
                f"No worker with {resources} came within {wait_seconds:g} s. "
                f"The cluster has {ray.cluster_resources()}."
            )
        actor.run.remote(call)
        # A reply is waited for, or the next call could overtake it and block the actor's last thread.
        return play_back(
            lambda: ray.get(actor.next_events.remote()), lambda line: ray.get(actor.reply.remote(line))
        )
    finally:
        ray.kill(actor)


def play_back(next_events: Callable[[], list[worker.Event]], reply: Callable[[str], object]) -> Any:
    while True:
        for kind, content in next_events():
            if kind == "result":
                return pickle.loads(content)
            if kind == "error":
                raise_again(*content)
            elif kind == "read":
                reply(sys.stdin.readline())
            elif kind == "log":
                logging.getLogger(content["name"]).handle(logging.makeLogRecord(content))
            else:
                print(content, end="", file=getattr(sys, kind), flush=True)


def raise_again(pickled: bytes | None, trace: str) -> NoReturn:
    cause = WorkerError(f"\n{trace.rstrip()}")
    try:
        error = pickle.loads(pickled or b"")
    except Exception:
        raise cause from None
    raise error from cause
