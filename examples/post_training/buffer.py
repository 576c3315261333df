"""The bounded buffer between the rollouts and the trainer."""

from __future__ import annotations

import collections
import threading
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Buffer(Generic[Item]):
    """A place is reserved before a rollout starts, so the bound also covers those that are under way."""

    def __init__(self, capacity: int, max_staleness: int) -> None:
        if capacity < 1 or max_staleness < 0:
            raise ValueError("the capacity must be positive, and the limit on staleness not negative")
        self.capacity, self.max_staleness = capacity, max_staleness
        self.dropped = 0
        self._reserved = 0
        self._ready: collections.deque[tuple[int, Item]] = collections.deque()
        self._closed = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    def reserve(self) -> bool:
        """Waits for a place. False means that the buffer was closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._reserved < self.capacity)
            self._reserved += not self._closed
            return not self._closed

    def put(self, item: Item, version: int) -> None:
        """Fills a reserved place. `version` is that of the oldest weights that had a part in `item`."""
        with self._changed:
            if len(self._ready) >= self._reserved:
                raise RuntimeError("no place was reserved")
            self._ready.append((version, item))
            self._changed.notify_all()

    def take(self, count: int, version: int) -> list[Item]:
        """Waits for `count` items that weights of `version` may learn from, and drops older ones."""
        taken: list[Item] = []
        with self._changed:
            while len(taken) < count:
                self._changed.wait_for(lambda: self._closed or self._ready)
                if self._closed:
                    raise self._error or RuntimeError("the buffer is closed")
                made_by, item = self._ready.popleft()
                if version - made_by <= self.max_staleness:
                    taken.append(item)
                else:
                    self.dropped += 1
                self._reserved -= 1
                self._changed.notify_all()
        return taken

    def close(self, error: BaseException | None = None) -> None:
        """Wakes all who wait. `take` raises `error`, so a producer's failure cannot hang the trainer."""
        with self._changed:
            self._closed, self._error = True, self._error or error
            self._changed.notify_all()
