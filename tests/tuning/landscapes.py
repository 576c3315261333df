"""Subjects whose times are synthetic, so that a search over them does the same on any machine."""

import ctypes
import dataclasses
import os
import random
import signal
import time

import numpy as np

from jax_tenon.tuning import Contender, Subject

SPACE = {name: list(range(8)) for name in "abcdef"}
FLOOR = {"a": 6, "b": 1, "c": 4, "d": 7, "e": 2, "f": 5}


def bowl(candidate):
    return 1 + 0.1 * sum(abs(candidate.get(name, 0) - best) for name, best in FLOOR.items())


def flat(_candidate):
    return 1.0


@dataclasses.dataclass
class Landscape(Subject):
    """A candidate with a `fault` is by far the fastest."""

    height: object = bowl
    noise: float = 0.0
    log: str = os.devnull

    def __post_init__(self):
        self.random = random.Random(0)

    def build(self, candidate):
        with open(self.log, "a") as log:
            print(candidate.get("fault"), file=log)
        if candidate.get("fault") == "build":
            raise SyntaxError("no such tile")
        return _Point(self, candidate)


class _Point(Contender):
    def __init__(self, landscape, candidate):
        self._landscape, self._fault, self._checks = landscape, candidate.get("fault"), 0
        self._seconds = 0.001 * (0.1 if self._fault else landscape.height(candidate))

    def results(self):
        self._checks += 1
        if self._fault == "crash":
            ctypes.string_at(0)
        elif self._fault == "hang":
            time.sleep(3600)
        elif self._fault == "raise":
            raise RuntimeError("the device is lost")
        elif self._fault == "interrupt":  # as a terminal does
            for process in (os.getpid(), os.getppid()):
                os.kill(process, signal.SIGINT)
            time.sleep(3600)
        is_wrong = self._fault == "wrong" or (self._fault == "wrong at times" and self._checks > 1)
        return [np.float32([1, 2, 3.001 if is_wrong else 3])]

    def time(self, runs):
        return runs * self._seconds * (1 + self._landscape.noise * self._landscape.random.random())
