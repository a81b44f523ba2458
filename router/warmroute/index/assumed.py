"""The blocks that requests carried to a worker and no event has confirmed, as vLLM's own LRU."""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from warmroute.index.strand import ABSENT, ASSUMED, Strand
from warmroute.index.table import BlockTable


class Use(NamedTuple):
    """A request's use of a strand's blocks up to `stop`. Uses sort in the order of eviction."""

    request: int
    # Minus where the strand began in the prompt, since a prefix's tail goes before its head.
    height: int
    # How many blocks the worker had stored by then.
    stored: int
    stop: int


class Assumed:
    def __init__(self, table: BlockTable, slot: int) -> None:
        self.blocks = 0
        self._table = table
        self._slot = slot
        # A use covers the blocks that no later one reached, so the oldest covers the last.
        self._uses: dict[Strand, list[Use]] = {}
        # The oldest use of each strand, among entries that are out of date.
        self._heap: list[tuple[Use, int, Strand]] = []
        self._entries = count()

    @property
    def strands(self) -> list[Strand]:
        return list(self._uses)

    def use(self, strand: Strand, use: Use) -> list[tuple[int, int]]:
        """Assumes what is absent of the leading blocks, and returns where that was."""
        holding, stop = strand.holdings.get(self._slot), use.stop
        end = len(holding.states) if holding else 0
        added = holding.runs(ABSENT, holding.lead, stop) if holding and holding.lead < end else []
        if end < stop:
            added.append((end, stop))
        for start, end in added:
            strand.set(self._slot, start, end, ASSUMED)
            self.blocks += end - start
        if added or strand in self._uses:
            older = self._uses.get(strand)
            older = [other for other in older if other.stop > stop] if older else []
            self._uses[strand] = [*older, use]
            if not older:
                self._enter(strand)
        return added

    def confirming(self, strand: Strand, start: int, stop: int) -> None:
        """These blocks are about to be confirmed."""
        if strand in self._uses:
            states = strand.holdings[self._slot].states
            self.blocks -= states.count(ASSUMED, start, stop)
            if states.find(ASSUMED, 0, start) < 0 and states.find(ASSUMED, stop) < 0:
                del self._uses[strand]

    def drop(self, strand: Strand, start: int, stop: int, most: int) -> int:
        """Takes up to `most` from the end of the range. Returns how many of it are left."""
        left = 0
        if strand in self._uses:
            holding = strand.holdings[self._slot]
            for begin, end in reversed(holding.runs(ASSUMED, start, stop)):
                if taken := min(end - begin, most):
                    strand.set(self._slot, end - taken, end, ABSENT)
                most, left = most - taken, left + end - begin - taken
                self.blocks -= taken
            if ASSUMED not in holding.states:
                del self._uses[strand]
        self._table.trim(strand)
        return left

    def age(self, capacity: int, stored: int) -> None:
        """Drops blocks once a cacheful of others has arrived since their last use."""
        while self._heap:
            use, _, strand = self._heap[0]
            uses = self._uses.get(strand)
            if uses and uses[0] is use:
                most = self.blocks if use.stored <= stored - capacity else self.blocks - capacity
                start = uses[1].stop if len(uses) > 1 else 0
                if most <= 0 or self.drop(strand, start, use.stop, most):
                    return
                heappop(self._heap)
                if strand in self._uses:
                    del uses[0]
                    self._enter(strand)
            else:
                heappop(self._heap)

    def split(self, head: Strand, at: int, tail: Strand) -> None:
        uses = self._uses.pop(head, [])
        beyond = [use for use in uses if use.stop > at]
        if beyond and ASSUMED in tail.holdings[self._slot].states:
            self._uses[tail] = [
                use._replace(height=use.height - at, stop=use.stop - at) for use in beyond
            ]
            self._enter(tail)
        if (holding := head.holdings.get(self._slot)) and ASSUMED in holding.states:
            uses = uses[len(beyond) :]
            if beyond and not (uses and uses[0].stop == at):
                uses.insert(0, beyond[-1]._replace(stop=at))
            self._uses[head] = uses
            self._enter(head)

    def _enter(self, strand: Strand) -> None:
        if len(self._heap) > 2 * len(self._uses) + 16:
            self._heap = [(uses[0], next(self._entries), s) for s, uses in self._uses.items()]
            heapify(self._heap)
        else:
            heappush(self._heap, (self._uses[strand][0], next(self._entries), strand))
