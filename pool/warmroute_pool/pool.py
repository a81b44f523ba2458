"""The pool as a worker uses it: transfers on threads, and no failure that reaches the caller."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from redis import ResponseError

from warmroute_pool.blocks import Layout
from warmroute_pool.counters import Counters
from warmroute_pool.monitor import Monitor, gauge_id
from warmroute_pool.nodes import FAILURES, Nodes
from warmroute_pool.options import Options
from warmroute_pool.retention import Calendar, Ledger
from warmroute_pool.store import Store

log = logging.getLogger(f"vllm.{__name__}")

_BATCH_BYTES = 64 * 2**20
_BATCH_BLOCKS = 512

T = TypeVar("T")


class Block(NamedTuple):
    key: bytes
    row: memoryview | None = None  # Its place in host memory. Without one it is only refreshed.
    position: int = 0  # The token at which it ends.
    retention: int = 0  # Milliseconds.


@dataclass(slots=True)
class Outcome:
    keys: list[bytes]  # The blocks that were loaded, or were just seen to be in the store.
    started: float
    ended: float = 0.0
    moved_bytes: int = 0
    complete: bool = False


class Transfer:
    """A load or a save under way. Its rows are in use until it is done."""

    def __init__(self, batches: list[Future[Outcome]]) -> None:
        self._batches = batches

    def done(self) -> bool:
        return all(batch.done() for batch in reversed(self._batches))

    def result(self) -> Outcome:
        """Waits. Batches overlap, so the time runs from the first start to the last end."""
        outcomes = [batch.result() for batch in self._batches]
        return Outcome(
            keys=[key for outcome in outcomes for key in outcome.keys],
            started=min((outcome.started for outcome in outcomes), default=0.0),
            ended=max((outcome.ended for outcome in outcomes), default=0.0),
            moved_bytes=sum(outcome.moved_bytes for outcome in outcomes),
            complete=all(outcome.complete for outcome in outcomes),
        )


class Pool:
    def __init__(
        self, options: Options, layout: Layout, after_probe: Callable[[], None] = lambda: None
    ) -> None:
        self.counters = Counters()
        self._options = options
        self._layout = layout
        self._nodes = Nodes(options.url, options.timeout_seconds)
        self._store = Store(self._nodes, layout, self.counters)
        self._calendar = Calendar(options.refresh_seconds * 1000, options.ttl_seconds * 1000)
        self._ledger = Ledger(self._nodes, self._calendar, layout.block_bytes)
        # Loads have their own threads because a request is waiting for each.
        self._readers = ThreadPoolExecutor(options.threads, "pool-read")
        self._writers = ThreadPoolExecutor(options.threads, "pool-write")
        self._batch_blocks = max(1, min(_BATCH_BLOCKS, _BATCH_BYTES // layout.block_bytes))
        self._refreshed: tuple[tuple[int, int], set[bytes]] = ((0, 0), set())
        self.id = gauge_id(self._nodes.address, layout.namespace)
        self.monitor = Monitor(self._nodes, self._ledger, self.counters)
        self.monitor.start(after_probe)

    def find(self, keys: Sequence[bytes]) -> list[bool]:
        """Which blocks the store has. This call alone waits for the store."""
        found: list[bool] = []
        with self._breaker():
            for batch in _batches(keys, _BATCH_BLOCKS):
                if not self.monitor.up:
                    break
                found += self._store.find([self._layout.name(key) for key in batch])
        found += [False] * (len(keys) - len(found))
        self._forget([key for key, present in zip(keys, found, strict=True) if not present])
        return found

    def load(self, blocks: Sequence[Block]) -> Transfer:
        """Start filling the rows, head first."""
        deadline = time.monotonic() + self._options.transfer_seconds
        size = max(1, min(self._batch_blocks, -(-len(blocks) // self._options.threads)))
        batches = _batches(blocks, size)
        return Transfer([self._readers.submit(self._load, batch, deadline) for batch in batches])

    def save(self, blocks: Sequence[Block]) -> Transfer:
        """Start recording a use of these blocks, and writing those that the store lacks."""
        deadline = time.monotonic() + self._options.transfer_seconds
        return Transfer([self._writers.submit(self._save, blocks, deadline)])

    def close(self) -> None:
        self.monitor.close()
        self.monitor.up = False  # Queued transfers end at once.
        self._readers.shutdown()
        self._writers.shutdown()
        self._nodes.close()

    @contextmanager
    def _breaker(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # An error that escaped would end the engine.
            if not isinstance(error, FAILURES):
                log.exception("Unexpected error in the KV pool")
            self.monitor.failed(error)

    def _may_call(self, deadline: float) -> bool:
        return self.monitor.up and time.monotonic() < deadline

    def _load(self, blocks: Sequence[Block], deadline: float) -> Outcome:
        outcome = Outcome([], time.monotonic())
        if self._may_call(deadline):
            with self._breaker():
                good = self._store.read(self._names(blocks), _rows(blocks), deadline)
                outcome.keys = [block.key for block, ok in zip(blocks, good, strict=True) if ok]
                self.monitor.transferred()
        self._forget(list({block.key for block in blocks}.difference(outcome.keys)))
        outcome.moved_bytes = len(outcome.keys) * self._layout.block_bytes
        outcome.complete = len(outcome.keys) == len(blocks)
        outcome.ended = time.monotonic()
        return outcome

    def _save(self, blocks: Sequence[Block], deadline: float) -> Outcome:
        outcome = Outcome([], time.monotonic())
        now = self.monitor.now()
        refreshed = self._refreshed_in_window(now)
        due = blocks
        if blocks and self._may_call(deadline):
            with self._breaker():
                due = self._due(blocks, refreshed)
                for batch in _batches(due, _BATCH_BLOCKS):
                    if self._may_call(deadline):
                        self._save_batch(batch, now, deadline, outcome)
        refreshed.update(outcome.keys)
        saved = set(outcome.keys)
        lost = [block for block in due if block.key not in saved]
        self._forget([block.key for block in lost])
        self.counters.add("dropped_blocks", sum(block.row is not None for block in lost))
        outcome.complete = not lost
        outcome.ended = time.monotonic()
        return outcome

    def _due(self, blocks: Sequence[Block], refreshed: set[bytes]) -> Sequence[Block]:
        """Leave out the unmarked blocks that this window has already seen."""
        # Eviction takes the tail first and a flush takes all, so the last vouches for the rest.
        seen = [block for block in blocks if block.key in refreshed and not block.retention]
        if not seen or not self._store.find(self._names(seen[-1:]))[0]:
            return blocks
        return [block for block in blocks if block.retention or block.key not in refreshed]

    def _save_batch(
        self, blocks: Sequence[Block], now: int, deadline: float, outcome: Outcome
    ) -> None:
        names = self._names(blocks)
        expiries = [
            self._calendar.expiry(now, block.position, lease_end)
            for block, lease_end in zip(blocks, self._renew(blocks, names, now), strict=True)
        ]
        present = self._store.keep(names, expiries)
        missing = [at for at, block in enumerate(blocks) if not present[at] and block.row]
        for batch in _batches(missing, self._batch_blocks):
            if not self._may_call(deadline):
                break
            accepted = self._store.write(
                [names[at] for at in batch],
                _rows([blocks[at] for at in batch]),
                [expiries[at] for at in batch],
                # A backlog drops writes, but must not open the breaker and stop loads too.
                time.monotonic() + self._options.transfer_seconds,
            )
            outcome.moved_bytes += accepted * self._layout.block_bytes
            self.monitor.transferred()
            if not accepted:
                break
        if missing:
            present = self._store.find(names)  # A full store may have evicted some to make room.
        outcome.keys += [block.key for block, ok in zip(blocks, present, strict=True) if ok]

    def _renew(self, blocks: Sequence[Block], names: Sequence[bytes], now: int) -> list[int]:
        quota = int(self.monitor.capacity_bytes * self._options.retention_share)
        asked = [(name, block.retention) for name, block in zip(names, blocks, strict=True)]
        try:
            renewal = self._ledger.renew(now, quota, asked)
        except ResponseError:  # A store that is too full for a lease can still be read.
            self.counters.add("errors")
            return [0] * len(blocks)
        self.monitor.retained_bytes = renewal.retained_bytes
        self.counters.add("retention_refused_blocks", renewal.refused)
        return renewal.lease_ends

    def _refreshed_in_window(self, now: int) -> set[bytes]:
        period = (self.monitor.epoch, self._calendar.window_end(now))
        current = self._refreshed
        if current[0] != period:
            current = self._refreshed = (period, set())
        return current[1]

    def _forget(self, keys: Sequence[bytes]) -> None:
        self._refreshed[1].difference_update(keys)

    def _names(self, blocks: Sequence[Block]) -> list[bytes]:
        return [self._layout.name(block.key) for block in blocks]


def _rows(blocks: Sequence[Block]) -> list[memoryview]:
    rows = [block.row for block in blocks if block.row is not None]
    assert len(rows) == len(blocks)
    return rows


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
