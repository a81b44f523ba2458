"""The indexes that rival rules keep."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence


def depth(keys: Sequence[int], present: Callable[[int], bool], start: int = 0) -> int:
    """How many leading keys are present. Every cache here drops a tail before its head."""
    return bisect_left(keys, True, start, key=lambda key: not present(key))


class Copies(Counter[int]):
    """Block keys, each present until its last copy is removed."""

    def remove(self, keys: Sequence[int]) -> None:
        for key in keys:
            if left := self.pop(key) - 1:
                self[key] = left
