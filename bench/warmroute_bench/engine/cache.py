"""The paged prefix cache.

It behaves like vLLM's pool of single blocks, but keeps consecutive blocks that share a fate in
one run, so a request costs a few operations per run and none per block. The rules:

- Keys are chained: equal keys imply equal prefixes.
- Empty blocks are used first, then the least recently freed, a prefix's tail before its head.
- A lease holds whole runs, and prefixes part only between runs. Runs are split to keep it so.
- A key that is stored again gets a second copy. Each copy of such a key is a run of its own.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Run:
    keys: list[int]
    holders: list["Lease"]
    can_grow: bool = False  # Only while no other request relies on where it ends.


@dataclass(slots=True, eq=False)
class Lease:
    """The blocks of one request."""

    runs: list[Run] = field(default_factory=list)
    blocks: int = 0
    keyed: int = 0  # The leading blocks, which are in `runs`; the others are private.


@dataclass(slots=True)
class Match:
    runs: list[Run]
    blocks: int
    idle_blocks: int  # These count as free until the match is acquired.
    last_run_blocks: int


class BlockCache:
    def __init__(self, blocks: int) -> None:
        self.total = blocks
        self.free = blocks  # Empty, or cached and held by nobody.
        self._empty = blocks
        self._by_first_key: dict[int, list[Run]] = {}
        self._idle: OrderedDict[Run, None] = OrderedDict()

    @property
    def used(self) -> int:
        return self.total - self.free

    def contents(self) -> list[int]:
        """Every cached key, once per copy."""
        return [key for runs in self._by_first_key.values() for run in runs for key in run.keys]

    def match(self, keys: Sequence[int], limit: int) -> Match:
        """Find up to `limit` leading blocks, changing nothing."""
        limit = min(limit, len(keys))
        runs = []
        found = idle = shared = 0
        while found < limit and (copies := self._by_first_key.get(keys[found])):
            run = copies[0]
            shared = len(run.keys)
            whole = found + shared <= limit and run.keys[-1] == keys[found + shared - 1]
            if not whole:
                shared = _shared_length(run.keys, keys, found, limit)
            runs.append(run)
            found += shared
            if not run.holders:
                idle += shared
            if not whole:
                break
        return Match(runs, found, idle, shared)

    def acquire(self, match: Match) -> Lease:
        """Hold the blocks of a match made since the cache last changed."""
        runs = match.runs
        lease = Lease(runs, match.blocks, match.blocks)
        if runs and match.last_run_blocks < len(runs[-1].keys):
            runs[-1] = self._split(runs[-1], match.last_run_blocks)
        for run in runs:
            self._idle.pop(run, None)
            run.holders.append(lease)
            run.can_grow = False
        self.free -= match.idle_blocks
        return lease

    def allocate(self, lease: Lease, count: int) -> list[int]:
        """Add `count` free blocks to a lease, and return the keys that this evicts."""
        lease.blocks += count
        self.free -= count
        missing = max(0, count - self._empty)
        self._empty -= count - missing
        evicted: list[int] = []
        while missing:
            run = next(iter(self._idle))
            if missing >= len(run.keys):
                del self._idle[run]
                copies = self._by_first_key[run.keys[0]]
                copies.remove(run)
                if not copies:
                    del self._by_first_key[run.keys[0]]
            tail = run.keys[-missing:]
            del run.keys[-missing:]
            missing -= len(tail)
            evicted += reversed(tail)
        return evicted

    def store(self, lease: Lease, keys: Sequence[int]) -> None:
        """Give keys to the lease's next private blocks, which others can then share."""
        lease.keyed += len(keys)
        for position, key in enumerate(keys):
            if key in self._by_first_key:
                self._isolate(key)
                self._add(lease, Run([key], [lease]))
                continue
            if lease.runs and lease.runs[-1].can_grow:
                lease.runs[-1].keys += keys[position:]
            else:
                self._add(lease, Run(list(keys[position:]), [lease], can_grow=True))
            return

    def release(self, lease: Lease) -> None:
        private = lease.blocks - lease.keyed
        self._empty += private
        self.free += private
        for run in reversed(lease.runs):
            run.holders.remove(lease)
            if not run.holders:
                self._idle[run] = None
                self.free += len(run.keys)
        lease.runs = []
        lease.blocks = lease.keyed = 0

    def clear(self) -> bool:
        """Forget everything, unless a block is in use."""
        if self.used:
            return False
        self._by_first_key.clear()
        self._idle.clear()
        self._empty = self.total
        return True

    def _add(self, lease: Lease, run: Run) -> None:
        lease.runs.append(run)
        self._by_first_key.setdefault(run.keys[0], []).append(run)

    def _split(self, run: Run, at: int) -> Run:
        """Return the head as a new run. The tail keeps the old one's place among idle runs."""
        head = Run(run.keys[:at], run.holders.copy())
        del run.keys[:at]
        self._by_first_key[head.keys[0]] = [head]
        self._by_first_key[run.keys[0]] = [run]
        for lease in run.holders:
            lease.runs.insert(lease.runs.index(run), head)
        return head

    def _isolate(self, key: int) -> None:
        """Make a key that is about to be copied a run of its own."""
        run = self._by_first_key[key][0]
        if len(run.keys) == 1:
            run.can_grow = False
            return
        head = self._split(run, 1)
        if not head.holders:
            order = list(self._idle)
            order.insert(order.index(run) + 1, head)
            self._idle = OrderedDict.fromkeys(order)


def common_prefix(one: Sequence[int], other: Sequence[int], limit: int) -> int:
    return _shared_length(one, other, 0, min(limit, len(other)))


def _shared_length(run: Sequence[int], keys: Sequence[int], start: int, limit: int) -> int:
    # Chained keys never agree again once they differ, so bisection finds the first difference.
    positions = range(min(len(run), limit - start))
    return bisect_left(positions, True, key=lambda i: run[i] != keys[start + i])
