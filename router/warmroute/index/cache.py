"""What one worker's cache holds.

A block is in the table for one of two reasons, never both:

- confirmed: an event announced it, and it stays until an event removes its last copy;
- assumed: a request carried it there. An event turns it into a confirmed block. Without one it
  ages out as in vLLM's own LRU, which is the whole model for a worker that sends no events.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmroute.index.table import BlockTable


class Change(NamedTuple):
    """Blocks stored under these engine hashes, or removed if there are no keys."""

    hashes: Sequence[int]
    keys: Sequence[int]


@dataclass(slots=True)
class Claim:
    """The blocks that one request was the first to bring."""

    keys: Sequence[int]
    added: list[int]
    retractions: int


class WorkerCache:
    def __init__(self, table: BlockTable, bit: int) -> None:
        self.bit = bit
        self.model = ""
        self.block_size = 1
        self.capacity_tokens = 0
        # The keys of the last requests sent, where events with unknown parents are looked for.
        self.recent: deque[Sequence[int]] = deque(maxlen=8)
        self._table = table
        self._key_of: dict[int, int] = {}
        self._spare_copies: dict[int, int] = {}
        # Prompts that differ only in their media have other engine hashes but equal keys.
        self._twins: dict[int, int] = {}
        # Oldest first; the value is `_stored` at the block's last use.
        self._assumed: OrderedDict[int, int] = OrderedDict()
        self._stored = 0
        self._retractions = 0

    @property
    def confirmed_blocks(self) -> int:
        return len(self._key_of)

    @property
    def assumed_blocks(self) -> int:
        return len(self._assumed)

    def key_of(self, engine_hash: int) -> int | None:
        return self._key_of.get(engine_hash)

    def apply(self, change: Change) -> None:
        if change.keys:
            self._store(change.hashes, change.keys)
        else:
            self._remove(change.hashes)

    def snapshot(self) -> Change:
        """One change that rebuilds the confirmed blocks, copies included."""
        spare = [block for block, count in self._spare_copies.items() for _ in range(count)]
        return Change(
            [*self._key_of, *spare], [*self._key_of.values(), *map(self._key_of.__getitem__, spare)]
        )

    def reset(self, model: str, block_size: int, capacity_tokens: int) -> None:
        self.clear()
        self.model, self.block_size, self.capacity_tokens = model, block_size, capacity_tokens

    def clear(self) -> None:
        self._table.discard(self._key_of.values(), self.bit)
        self._table.discard(self._assumed, self.bit)
        for blocks in (self._key_of, self._spare_copies, self._twins, self._assumed):
            blocks.clear()
        self._retractions += 1

    def claim(self, keys: Sequence[int], held: int) -> Claim:
        """Count a request's blocks as present. The first `held` of them are already."""
        self.recent.append(keys)
        new = keys[held : self.capacity_tokens // self.block_size]
        known = set(self._table.add(new, self.bit))
        added = [key for key in new if key not in known] if known else list(new)
        assumed = self._assumed
        # A prefix's tail is evicted before its head, so the head goes in last.
        used = list(filter(assumed.__contains__, keys)) if assumed else []
        assumed.update(dict.fromkeys(reversed(added), self._stored))
        for key in reversed(used):
            assumed[key] = self._stored
            assumed.move_to_end(key)
        return Claim(keys, added, self._retractions)

    def retract(self, claim: Claim) -> None:
        """The request ended before its prompt was computed."""
        gone = [key for key in claim.added if self._assumed.pop(key, None) is not None]
        self._table.discard(gone, self.bit)
        self._retractions += 1

    def fulfil(self, claim: Claim) -> None:
        """The prompt was computed, even if the request that it followed was retracted."""
        if claim.retractions != self._retractions:
            self.claim(claim.keys, self._table.depths(claim.keys).get(self.bit, 0))
        # Not before now, or a request that the worker refuses would evict from the model.
        self._age()

    def _store(self, hashes: Iterable[int], keys: Iterable[int]) -> None:
        key_of, assumed = self._key_of, self._assumed
        unseen = []
        before = len(key_of)
        for block, key in zip(hashes, keys, strict=True):
            if block in key_of:
                self._spare_copies[block] = self._spare_copies.get(block, 0) + 1
                continue
            key_of[block] = key
            if assumed.pop(key, None) is None:
                unseen.append(key)
        for key in self._table.add(unseen, self.bit):
            self._twins[key] = self._twins.get(key, 0) + 1
        self._stored += len(key_of) - before
        self._age()

    def _remove(self, hashes: Iterable[int]) -> None:
        key_of, spare, twins = self._key_of, self._spare_copies, self._twins
        gone = []
        for block in hashes:
            if block in spare:
                _count_down(spare, block)
            elif (key := key_of.pop(block, None)) is None:
                continue
            elif key in twins:
                _count_down(twins, key)
            else:
                gone.append(key)
        self._table.discard(gone, self.bit)

    def _age(self) -> None:
        """Drop assumed blocks once a cacheful of others has arrived since their last use."""
        assumed = self._assumed
        capacity = self.capacity_tokens // self.block_size
        gone = [assumed.popitem(last=False)[0] for _ in range(len(assumed) - capacity)]
        while assumed and next(iter(assumed.values())) <= self._stored - capacity:
            gone.append(assumed.popitem(last=False)[0])
        self._table.discard(gone, self.bit)


def _count_down(counts: dict[int, int], item: int) -> None:
    if (left := counts.pop(item) - 1) > 0:
        counts[item] = left
