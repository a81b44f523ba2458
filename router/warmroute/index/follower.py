"""Applies one worker's event batches to its cache, in order and at most once."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.index.cache import Change, WorkerCache
from warmroute.index.events import Event, decode_batch
from warmroute.prompt.keys import TOKEN_BYTES, chain_keys, pack_tokens, root_key

_MAX_UNKEYED = 100_000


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
            for event in decode_batch(batch.payload):
                self._apply(event)
        except (msgspec.DecodeError, UnicodeDecodeError, OverflowError, RecursionError):
            # It may have held a removal, so what was confirmed can no longer be vouched for.
            self.counts["unreadable"] += 1
            if self.cache.confirmed_blocks:
                self._clear()

    def _apply(self, event: Event) -> None:
        if event.type == "AllBlocksCleared":
            self.cache.clear()
            self.journal = None
        elif self.group not in (None, event.group_idx or 0):
            return
        elif event.medium in ("GPU", None):
            self._apply_to_gpu(event)
        elif event.medium == "CPU":
            self._apply_to_host(event)
        elif event.medium == "STORAGE" and event.type == "BlockStored":
            self.counts["pool_stores"] += 1
            for keys in self.awaited.values():
                keys.difference_update(map(self.cache.key_of, event.hashes))

    def _apply_to_gpu(self, event: Event) -> None:
        hashes = event.hashes
        if event.type == "BlockRemoved":
            self._change(self.cache, Change(hashes, ()))
        elif event.type == "BlockStored" and event.spells_prefix and self._adopt_layout(event):
            packed = pack_tokens(event.token_ids)
            if (parent := self._parent_key(event, packed)) is None:
                self.counts["orphans"] += 1
                return
            self._change(self.cache, Change(hashes, chain_keys(parent, packed, event.block_size)))
            if keyed := self._unkeyed and self._unkeyed.intersection(hashes):
                self._unkeyed -= keyed
                self._store_on_host(keyed)

    def _apply_to_host(self, event: Event) -> None:
        if event.type == "BlockStored":
            self._store_on_host(event.hashes)
        elif event.type == "BlockRemoved":
            self._unkeyed.difference_update(event.hashes)
            self._change(self.host, Change(event.hashes, ()))

    def _store_on_host(self, hashes: Iterable[int]) -> None:
        keys = {}
        for block in hashes:
            if self.host.key_of(block) is not None:
                continue
            if (key := self.cache.key_of(block)) is not None:
                keys[block] = key
            elif len(self._unkeyed) < _MAX_UNKEYED:
                self._unkeyed.add(block)
        if keys:
            self._change(self.host, Change(list(keys), list(keys.values())))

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

    def _parent_key(self, event: Event, packed: bytes) -> int | None:
        if (parent := event.parent) is None:
            return root_key(self.cache.model, event.lora_name, event.salt)
        if (key := self.cache.key_of(parent)) is not None:
            return key
        # The parent was stored before we listened, and a hit is never announced again. A busy
        # system prompt would hide all that follows it, so find the block in a recent request.
        block = packed[: event.block_size * TOKEN_BYTES]
        for keys in reversed(self.cache.recent):
            for at in range(len(keys) - 1, 0, -1):
                if xxh3_64_intdigest(block, keys[at - 1]) == keys[at]:
                    return keys[at - 1]
        return None

    def _change(self, tier: WorkerCache, change: Change) -> None:
        tier.apply(change)
        if self.journal is not None:
            self.journal.append((tier, change))

    def _clear(self) -> None:
        self.cache.clear()
        self.host.clear()
        self._unkeyed.clear()
        self.journal = None
