"""The few workers of a large fleet that are worth pricing for one request.

Those are the warmest, the lightest seen lately, and the next few in rotation. The best of a few is
nearly as good as the best of all, and finding it takes the same time in a fleet of any size.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from warmroute.index.view import Lookup
from warmroute.scheduling.load import Load
from warmroute.scheduling.target import Target

# A fleet up to this size is priced whole.
WHOLE_FLEET = 16
_WARM = 5
_LIGHT = 2
_ROTATING = 5


class Shortlist:
    def __init__(self) -> None:
        self._targets: tuple[Target, ...] = ()
        self._by_slot: dict[int, Target] = {}
        self._by_load: dict[Load | None, Target] = {}
        self._slots = 0
        self._next = 0
        self._light: list[Target] = []

    def pick(
        self, targets: tuple[Target, ...], lookup: Lookup, favourites: Sequence[Load | None]
    ) -> Sequence[Target]:
        """The workers with the `favourites` among their loads are on it, if they are open."""
        if len(targets) <= WHOLE_FLEET:
            return targets
        if targets != self._targets:
            self._adopt(targets)
        start = self._next % len(targets)
        self._next = start + _ROTATING
        rotating = (*targets[start : self._next], *targets[: max(self._next - len(targets), 0)])
        picked = dict.fromkeys((*self._light, *rotating))
        self._light = sorted(picked, key=_weight)[:_LIGHT]
        for load in favourites:
            if target := self._by_load.get(load):
                picked[target] = None
        for target in picked:
            lookup.walk(target.cache)
        for walk in lookup.walks.values():
            picked.update(dict.fromkeys(islice(self._warmest(walk.depths, start), _WARM)))
        return list(picked)

    def _adopt(self, targets: tuple[Target, ...]) -> None:
        self._targets = targets
        self._by_slot = {tier.slot: t for t in targets for tier in (t.cache, t.host)}
        self._by_load = {target.load: target for target in targets}
        self._slots = sum(1 << slot for slot in self._by_slot)
        self._light = [target for target in self._light if target.load in self._by_load]

    def _warmest(self, depths: dict[int, int], start: int) -> Iterator[Target]:
        """Workers that hold as much as each other take turns at coming first."""
        first = self._targets[start].cache.slot
        for depth in sorted(depths, reverse=True):
            slots = depths[depth] & self._slots
            later = slots >> first << first
            for mask in later, slots ^ later:
                while mask:
                    yield self._by_slot[(mask & -mask).bit_length() - 1]
                    mask &= mask - 1


def _weight(target: Target) -> tuple[int, int]:
    load = target.load
    return load.requests + len(load.rests), load.tokens + load.resting_tokens
