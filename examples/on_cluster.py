"""One decorator sends a function to a Ray cluster. Its result, logs, errors and debugger come back.

With no --address, starts a Ray of its own on loopback, and stops it at the end.
"""

from __future__ import annotations

import bdb
import contextlib
import io
import logging
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

import beside_stock
from cluster.decorator import on_cluster
from cluster.local import leave_the_network, local_ray

SPOT, STRIKE, RATE, VOLATILITY, DATES = 100.0, 100.0, 0.03, 0.25, 64  # over one year


def simulate(key: Array, paths: int) -> tuple[Array, Array]:
    """The price of a call on a share's geometric mean, by Monte Carlo, and its standard error."""

    def advance(carry: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        shock = VOLATILITY / DATES**0.5 * jax.random.normal(key, (paths,))
        growth = carry[0] + (RATE - VOLATILITY**2 / 2) / DATES + shock
        return (growth, carry[1] + growth / DATES), None

    (_, mean_growth), _ = jax.lax.scan(advance, (jnp.zeros(paths),) * 2, jax.random.split(key, DATES))
    payoffs = math.exp(-RATE) * jnp.maximum(SPOT * jnp.exp(mean_growth) - STRIKE, 0)
    return payoffs.mean(), payoffs.std() / paths**0.5


def exact_price() -> float:
    """The logarithm of a geometric mean is normal, which gives a closed form."""
    mean = math.log(SPOT / STRIKE) + (RATE - VOLATILITY**2 / 2) * (DATES + 1) / (2 * DATES)
    spread = VOLATILITY * math.sqrt((DATES + 1) * (2 * DATES + 1) / 6) / DATES
    cdf = statistics.NormalDist().cdf
    gain = math.exp(mean + spread**2 / 2) * cdf(mean / spread + spread) - cdf(mean / spread)
    return math.exp(-RATE) * STRIKE * gain


def price(paths: int) -> tuple[Any, beside_stock.Timing]:
    return beside_stock.timed(lambda key: simulate(key, paths), jax.random.key(0))


@on_cluster()
def price_on_cluster(paths: int) -> tuple[Any, beside_stock.Timing]:
    print(f"Process {os.getpid()} has {jax.devices()[0].client.platform_version}.")
    logging.getLogger("pricing").info("Simulating %d paths.", paths)
    return price(paths)


@on_cluster(post_mortem=True)
def faulty(count: int) -> Array:
    squares = jnp.arange(count) ** 2
    breakpoint()
    return squares @ jnp.ones(count + 1)


@contextlib.contextmanager
def typing_in(*lines: str) -> Iterator[io.StringIO]:
    """Stands in for a user at the terminal. Gives all that they would see."""
    screen, waiting = io.StringIO(), iter(lines)

    def readline() -> str:
        screen.write(line := next(waiting, "quit") + "\n")
        return line

    with mock.patch("sys.stdin", readline=readline), contextlib.redirect_stdout(screen):
        try:
            yield screen
        finally:
            print(screen.getvalue(), end="", file=sys.__stdout__)


def check(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"Failed: {what}.")
    print(f"Checked: {what}.", flush=True)


def show_result_and_logs(paths: int) -> tuple[float, beside_stock.Timing]:
    started = time.perf_counter()
    with typing_in() as screen:
        logging.basicConfig(level=logging.INFO, stream=screen, format="%(levelname)s %(name)s: %(message)s")
        (estimate, error), timing = price_on_cluster(paths)
    print(f"The call took {time.perf_counter() - started:.1f} s, and one simulation {timing.running:.2f} s.")
    print(f"The price is {estimate:.4f} +- {error:.4f}, and by the closed form {exact_price():.4f}.")
    seen = screen.getvalue()
    logging.basicConfig(force=True)
    check(abs(estimate - exact_price()) < 4 * error, "they agree within four standard errors")
    check("tenon" in seen and f"Process {os.getpid()} " not in seen, "it ran on Tenon, in another process")
    check(f"INFO pricing: Simulating {paths} paths." in seen, "its log came back")
    return estimate, timing


def show_debugger_and_error() -> None:
    failure = None
    with typing_in("p int(squares.sum())", "count = 6", "continue", "where", "continue") as screen:
        try:
            faulty(4)
        except TypeError as error:
            failure = error
    check("\n14\n" in screen.getvalue(), "the debugger read an array on the worker")
    check("(4,) and (7,)" in str(failure), "it changed a variable, and the error came back with its type")
    line = "return squares @ jnp.ones(count + 1)"
    check(failure is not None and line in str(failure.__cause__), "the worker's traceback came with it")
    check(line in screen.getvalue().partition("(Pdb) where")[2], "the debugger opened again at the error")


def debug_by_hand() -> None:
    print("The next line will fail. Type `count = 3` to mend it, then `continue`; or `quit`.", flush=True)
    try:
        print(f"The worker returned {faulty(4)}.")
    except TypeError as error:
        print(f"The worker's error came back: {error!r}")
    except bdb.BdbQuit:
        print("The call was abandoned.")


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    import ray

    with ray.init(address):
        yield


def main() -> None:
    parser = beside_stock.parser(__doc__)
    parser.add_argument("--address", help="a running cluster, such as ray://127.0.0.1:10001")
    parser.add_argument("--debug", action="store_true", help="only open the debugger, for you to type in")
    options = parser.parse_args()
    if not options.address and not leave_the_network():
        print("No network namespace is to be had here, so only its settings keep Ray on loopback.")

    paths = 4_000_000 if options.full else 200_000
    with joined(options.address) if options.address else local_ray():
        import ray.cloudpickle

        ray.cloudpickle.register_pickle_by_value(beside_stock)  # the cluster has no copy of it
        if options.debug:
            return debug_by_hand()
        estimate, timing = show_result_and_logs(paths)
        print()
        show_debugger_and_error()
    if options.compare:
        (stock_estimate, _), stock_timing = beside_stock.on_stock(price, paths)
        check(math.isclose(estimate, stock_estimate, rel_tol=1e-4), "stock JAX finds the same price")
        beside_stock.print_ratio("One simulation", timing, stock_timing)


if __name__ == "__main__":
    main()
