"""Applies one worker's event batches to its cache, in order and at most once."""

from collections import Counter
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.index.cache import Change, WorkerCache
from warmroute.index.events import Event, decode_batch
from warmroute.prompt.keys import TOKEN_BYTES, chain_keys, pack_tokens, root_key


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
    def __init__(self, cache: WorkerCache) -> None:
        self.cache = cache
        self.position: Position | None = None
        # The one layer group that stands for the prefix; a hybrid model's others repeat its hashes.
        self.group: int | None = None
        # What the record has yet to write. None when it has to write everything anyway.
        self.journal: list[Change] | None = None
        self.counts: Counter[str] = Counter()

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
        except (msgspec.DecodeError, UnicodeDecodeError, OverflowError):
            # It may have held a removal, so what was confirmed can no longer be vouched for.
            self.counts["unreadable"] += 1
            if self.cache.confirmed_blocks:
                self._clear()

    def _apply(self, event: Event) -> None:
        if event.type == "AllBlocksCleared":
            self._clear()
        elif not event.on_device or self.group not in (None, event.group_idx or 0):
            return
        elif event.type == "BlockRemoved":
            self._change(Change(event.hashes, ()))
        elif event.type == "BlockStored" and event.spells_prefix and self._adopt_layout(event):
            packed = pack_tokens(event.token_ids)
            if (parent := self._parent_key(event, packed)) is None:
                self.counts["orphans"] += 1
            else:
                self._change(Change(event.hashes, chain_keys(parent, packed, event.block_size)))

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

    def _change(self, change: Change) -> None:
        self.cache.apply(change)
        if self.journal is not None:
            self.journal.append(change)

    def _clear(self) -> None:
        self.cache.clear()
        self.journal = None
