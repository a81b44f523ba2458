"""The one table that lookups read: block key -> the workers that hold it, as a bit mask."""

from collections.abc import Iterable, Sequence
from itertools import groupby


class BlockTable:
    def __init__(self) -> None:
        self._holders: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, keys: Iterable[int], bit: int) -> list[int]:
        """Returns the keys that the worker held already."""
        holders = self._holders
        known = []
        for key in keys:
            mask = holders.get(key)
            if mask is None:
                # Storing `bit` itself lets all of a worker's private blocks share one int.
                holders[key] = bit
            elif mask & bit:
                known.append(key)
            else:
                holders[key] = mask | bit
        return known

    def discard(self, keys: Iterable[int], bit: int) -> None:
        holders = self._holders
        for key in keys:
            mask = holders.pop(key, bit)
            if mask != bit:
                holders[key] = mask & ~bit

    def depths(self, keys: Sequence[int]) -> dict[int, int]:
        """For each worker's bit, how many leading keys it holds. Absent means none.

        Neighbouring blocks nearly always have the same holders, so the walk goes run by run
        and its cost does not grow with the fleet.
        """
        depths: dict[int, int] = {}
        alive = depth = 0
        for mask, run in groupby(map(self._holders.get, keys)):
            still = (mask or 0) & alive if depth else mask or 0
            _spread(alive & ~still, depth, depths)
            alive = still
            if not alive:
                break
            depth += len(list(run))
        _spread(alive, depth, depths)
        return depths

    def extend(self, keys: Sequence[int], depth: int, bit: int) -> int:
        """How far one cache continues a prefix whose first `depth` blocks are elsewhere."""
        if depth == len(keys) or not self._holders.get(keys[depth], 0) & bit:
            return depth
        return depth + self.depths(keys[depth:])[bit]


def _spread(mask: int, depth: int, depths: dict[int, int]) -> None:
    while mask:
        bit = mask & -mask
        depths[bit] = depth
        mask ^= bit
