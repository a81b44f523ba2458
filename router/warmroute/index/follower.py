"""Applies one worker's event batches to its cache, in order and at most once."""

import struct
from collections import Counter
from collections.abc import Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.index.cache import WorkerCache
from warmroute.index.change import Change
from warmroute.index.events import Event, decode_batch, numbers
from warmroute.prompt.keys import TOKEN_BYTES, chain_keys, root_key

_MAX_UNKEYED = 100_000
_MAX_ORPHANS = 10_000
_KIND, _HASHES = attrgetter("type", "medium"), attrgetter("block_hashes")


class Batch(NamedTuple):
    sequence: int
    payload: bytes

    @property
    def digest(self) -> int:
        return xxh3_64_intdigest(self.payload, self.sequence)


class Position(NamedTuple):
    """The last batch applied. Its digest tells it from a restarted engine's of that number."""

    sequence: int
    digest: int


class Follower:
    def __init__(self, cache: WorkerCache, host: WorkerCache) -> None:
        self.cache = cache
        self.host = host
        self.position: Position | None = None
        # The one layer group that stands for the prefix; a hybrid model's others repeat its hashes.
        self.group: int | None = None
        # What the record has yet to write. None when it has to write everything anyway.
        self.journal: list[tuple[WorkerCache, Change]] | None = None
        self.counts: Counter[str] = Counter()
        # Keys that callers are waiting to see in the pool. Each is struck off as it is announced.
        self.awaited: dict[int, set[int]] = {}
        # Host events name no salt, so a block loaded from the pool has no key until the GPU's
        # event gives it one.
        self._unkeyed: set[int] = set()
        # The last blocks of events that had no place. What follows them has none either.
        self._orphans: set[int] = set()

    @property
    def next_sequence(self) -> int:
        return self.position.sequence + 1 if self.position else 0

    def continues(self, first: Batch | None) -> bool:
        """Whether a replay asked for from our position belongs to the history that we hold."""
        if self.position is None:
            return True
        if first is None:
            return False
        return first.sequence == self.next_sequence or first.digest == self.position.digest

    def forget(self) -> None:
        """The engine restarted, or batches are lost for good: trust nothing that it said."""
        self.counts["resets"] += self.position is not None
        self.position = self.group = None
        self._clear()

    def apply(self, batch: Batch) -> None:
        self.position = Position(batch.sequence, batch.digest)
        self.counts["batches"] += 1
        try:
            self._apply(decode_batch(batch.payload))
        except (msgspec.DecodeError, UnicodeDecodeError, struct.error, RecursionError):
            # It may have held a removal, so what was confirmed can no longer be vouched for.
            self.counts["unreadable"] += 1
            if self.cache.confirmed_blocks:
                self._clear()

    def _apply(self, events: list[Event]) -> None:
        for (kind, medium), run in groupby(events, _KIND):
            if kind == "AllBlocksCleared":
                self.cache.clear()
                self.journal = None
            elif kind == "BlockStored" and medium in ("GPU", None):
                for event in run:
                    self._store(event)
            else:
                # These come one block to an event, and are far cheaper taken together.
                if (group := self.group) is not None:
                    run = (event for event in run if (event.group_idx or 0) == group)
                self._apply_by_hash(
                    kind, medium, numbers([*chain.from_iterable(map(_HASHES, run))])
                )

    def _apply_by_hash(self, kind: str, medium: str | None, hashes: list[int]) -> None:
        if not hashes:
            return
        match kind, medium:
            case "BlockRemoved", "GPU" | None:
                self._change(self.cache, Change(hashes, ()))
            case "BlockRemoved", "CPU":
                self._unkeyed.difference_update(hashes)
                self._change(self.host, Change(hashes, ()))
            case "BlockStored", "CPU":
                self._store_on_host(hashes)
            case "BlockStored", "STORAGE":
                self.counts["pool_stores"] += len(hashes)
                for keys in self.awaited.values():
                    keys.difference_update(map(self.cache.key_of, hashes))

    def _store(self, event: Event) -> None:
        ours = self.group in (None, event.group_idx or 0)
        if not (ours and event.spells_prefix and self._adopt_layout(event)):
            return
        hashes, packed = numbers(event.block_hashes), event.packed
        if (parent := event.parent) is None:
            key: int | None = root_key(self.cache.model, event.lora_name, event.salt)
        else:
            key = self.cache.key_of(parent)
        if key is not None:
            change = Change(hashes, chain_keys(key, packed, event.block_size), parent)
        elif parent not in self._orphans and (way := self._way_to(packed, event.block_size)):
            change = Change(hashes, [*way, *chain_keys(way[-1], packed, event.block_size)])
        else:
            self.counts["orphans"] += 1
            if len(self._orphans) >= _MAX_ORPHANS:
                self._orphans.clear()
            self._orphans.add(hashes[-1])
            return
        self._change(self.cache, change)
        if self._unkeyed and not self._unkeyed.isdisjoint(hashes):
            self._store_on_host([block for block in hashes if block in self._unkeyed])

    def _store_on_host(self, hashes: list[int]) -> None:
        keyed = []
        for block in dict.fromkeys(hashes):
            if self.host.holds(block):
                continue
            if self.cache.holds(block):
                keyed.append(block)
            elif len(self._unkeyed) < _MAX_UNKEYED:
                self._unkeyed.add(block)
        self._unkeyed.difference_update(keyed)
        for change in list(self.cache.describe(keyed)):
            self._change(self.host, change)

    def _adopt_layout(self, event: Event) -> bool:
        """Events settle the block size. Later, smaller blocks are a hybrid's partial ones."""
        cache = self.cache
        if event.block_size != cache.block_size:
            if self.group is not None and event.block_size < cache.block_size:
                return False
            self._clear()
            cache.block_size = event.block_size
        self.group = event.group_idx or 0
        return True

    def _way_to(self, packed: bytes, block_size: int) -> Sequence[int]:
        """The keys before the first of these blocks, whose parent was stored before we listened.

        A hit is never announced again, so a busy system prompt would hide all that follows it.
        """
        block = packed[: block_size * TOKEN_BYTES]
        for keys in reversed(self.cache.recent):
            for at in range(len(keys) - 1, 0, -1):
                if xxh3_64_intdigest(block, keys[at - 1]) == keys[at]:
                    return keys[:at]
        return ()

    def _change(self, tier: WorkerCache, change: Change) -> None:
        tier.apply(change, self.cache)
        if self.journal is not None:
            self.journal.append((tier, change))

    def _clear(self) -> None:
        self.cache.clear()
        self.host.clear()
        self._unkeyed.clear()
        self._orphans.clear()
        self.journal = None
