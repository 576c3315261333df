"""Two ways to feed a trainer with rollouts: in lockstep, and asynchronously through a buffer."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from post_training.buffer import Buffer

Sampled = TypeVar("Sampled")
Judged = TypeVar("Judged")


def synchronous(
    roll_out: Callable[[int], Sampled], judge: Callable[[int, Sampled], Judged], count: int
) -> Generator[list[Judged], None, None]:
    """Yields batches of `count`. Their waits overlap each other and the sampling, but not the training."""
    with ThreadPoolExecutor(count) as environment:
        for first in itertools.count(step=count):
            pending = [environment.submit(judge, n, roll_out(n)) for n in range(first, first + count)]
            yield [future.result() for future in pending]


def asynchronous(
    roll_out: Callable[[int], Sampled],
    judge: Callable[[int, Sampled], Judged],
    count: int,
    buffer: Buffer[Judged],
    version_of: Callable[[Sampled], int],
) -> Generator[list[Judged], None, None]:
    """Yields batches as soon as they are judged. Each must make one new version of the weights."""

    def deliver(episode: int, sampled: Sampled) -> None:
        try:
            buffer.put(judge(episode, sampled), version_of(sampled))
        except BaseException as error:
            buffer.close(error)

    def produce() -> None:
        try:
            for episode in itertools.count():
                if not buffer.reserve():
                    return
                environment.submit(deliver, episode, roll_out(episode))
        except BaseException as error:
            buffer.close(error)

    with ThreadPoolExecutor(buffer.capacity) as environment:
        producer = threading.Thread(target=produce, daemon=True)
        producer.start()
        try:
            for version in itertools.count():
                yield buffer.take(count, version)
        finally:
            buffer.close()
            producer.join()
