"""The process of one side. It answers pickled requests until its input closes; see sides.py."""

import importlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

PROTOCOL = 4  # the two ends may differ in their versions of Python and NumPy


class Worker:
    run: Callable[[], object] | None = None

    def call(self, task: str, *arguments: Any) -> Any:
        module, _, function = task.partition(".")
        return getattr(importlib.import_module(f"tasks.{module}"), function)(*arguments)

    def prepare(self, task: str, *arguments: Any) -> Any:
        """Calls a task that returns what later turns will time, and a reply."""
        self.run = None  # frees the last task's arrays first
        self.run, reply = self.call(task, *arguments)
        return reply

    def turn(self, seconds: float, statistic: Callable[[list[float]], float]) -> float:
        run, times, deadline = self.run, [], time.perf_counter() + seconds
        assert run is not None
        while not times or time.perf_counter() < deadline:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return statistic(times)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not mix with the replies
    worker = Worker()
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, getattr(worker, method)(*arguments)
        except Exception as error:
            reply = " ".join(f"{type(error).__name__}: {error}".split())[:200], None
        pickle.dump(reply, replies, PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
