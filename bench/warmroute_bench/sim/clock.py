"""Virtual time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import TypeVarTuple

Args = TypeVarTuple("Args")


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._order = count()
        self._due: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []

    def at(self, time: float, action: Callable[[*Args], None], *args: *Args) -> None:
        heappush(self._due, (max(time, self.now), next(self._order), action, args))

    def after(self, seconds: float, action: Callable[[*Args], None], *args: *Args) -> None:
        self.at(self.now + seconds, action, *args)

    def run_until(self, time: float) -> None:
        while self._due and self._due[0][0] <= time:
            self.now, _, action, args = heappop(self._due)
            action(*args)
        self.now = time
