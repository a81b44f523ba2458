"""What one worker's cache holds.

A block is in the table for one of two reasons, never both:

- confirmed: an event announced it, and it stays until an event removes its last copy;
- assumed: a request carried it there. An event turns it into a confirmed block. Without one it
  ages out as in vLLM's own LRU, which is the whole model for a worker that sends no events.
"""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, repeat

from warmroute.index.assumed import Assumed, Use
from warmroute.index.change import Change, Frozen, rebuilding, storing
from warmroute.index.copies import Copies
from warmroute.index.strand import ABSENT, CONFIRMED, HASH_BYTES, Holding, Strand
from warmroute.index.table import BlockTable, Span


@dataclass(slots=True)
class Claim:
    """The blocks that one request was the first to bring, as ranges of its keys."""

    keys: Sequence[int]
    added: list[tuple[int, int]]
    retractions: int


class WorkerCache:
    def __init__(self, table: BlockTable, slot: int) -> None:
        self.slot = slot
        self.model = ""
        self.block_size = 1
        self.capacity_tokens = 0
        # The keys of the last requests sent, until events have confirmed them. Events with unknown
        # parents are looked for there.
        self.recent: deque[Sequence[int]] = deque(maxlen=8)
        # Counts the times that a request began or ended its prefill there.
        self.uses = 0
        self._table = table
        self._where: dict[int, Strand] = {}
        # Those with confirmed blocks.
        self._strands: dict[Strand, None] = {}
        self._copies = Copies()
        self._assumed = Assumed(table, slot)
        self._stored = 0
        self._retractions = 0
        table.on_split[slot] = self._split

    @property
    def confirmed_blocks(self) -> int:
        return len(self._where)

    @property
    def assumed_blocks(self) -> int:
        return self._assumed.blocks

    def holds(self, engine_hash: int) -> bool:
        if engine_hash in self._copies.names:
            return self._copies.count(engine_hash) > 0
        return engine_hash in self._where

    def key_of(self, engine_hash: int) -> int | None:
        strand, stop = self._after(engine_hash)
        return None if strand is None else strand.keys[stop - 1]

    def apply(
        self, change: Change, above: "WorkerCache | None" = None, aside: bool = False
    ) -> None:
        """A parent that this cache lacks is looked for in the one `above`.

        A snapshot is applied `aside`: its branches are old ones, which must not take strands over.
        """
        if change.keys:
            self._store(change, above, aside)
        else:
            self._remove(change.hashes)

    def describe(self, hashes: Sequence[int]) -> Iterator[Change]:
        """Changes that would store these blocks, which this cache holds, in another."""
        names = list(map(self._copies.names.get, hashes, hashes))
        done = 0
        for strand, group in groupby(names, self._where.__getitem__):
            holding = strand.holdings[self.slot]
            for start, stop in holding.ranges(list(group)):
                yield storing(strand.keys, holding, start, stop, hashes[done : done + stop - start])
                done += stop - start

    def snapshot(self) -> Iterator[Change]:
        """The changes that rebuild the confirmed blocks as they are now, copies included.

        Only raw bytes are copied at once. The cache may change while the result is read.
        """
        slot, where = self.slot, self._where
        frozen: Frozen = {}
        for strand in self._strands:
            holding = strand.holdings[slot]
            frozen[strand] = (
                strand.keys[: len(holding.states)],
                Holding(holding.states[:], holding.hashes[:], 0, holding.parent),
                where.get(holding.parent),  # type: ignore[arg-type]
            )
        added, removed = self._copies.history()
        copies = [next(self.describe([name]))._replace(hashes=[block]) for block, name in added]
        return chain(rebuilding(frozen), copies, [Change(removed, ())] if removed else ())

    def reset(self, model: str, block_size: int, capacity_tokens: int) -> None:
        self.clear()
        self.model, self.block_size, self.capacity_tokens = model, block_size, capacity_tokens

    def clear(self) -> None:
        for strand in {*self._strands, *self._assumed.strands}:
            strand.set(self.slot, 0, len(strand.keys), ABSENT)
            self._table.trim(strand)
        self._where, self._strands, self._copies = {}, {}, Copies()
        self._assumed = Assumed(self._table, self.slot)
        self._retractions += 1

    def claim(self, keys: Sequence[int]) -> Claim:
        """Count a request's blocks as present."""
        self.recent.append(keys)
        self.uses += 1
        room = self.capacity_tokens // self.block_size
        added, depth = [], 0
        for strand, _, count in self._table.place(keys[:room] if len(keys) > room else keys):
            for start, stop in self._assumed.use(
                strand, Use(self.uses, -depth, self._stored, count)
            ):
                added.append((depth + start, depth + stop))
            depth += count
        return Claim(keys, added, self._retractions)

    def retract(self, claim: Claim) -> None:
        """The request ended before its prompt was computed."""
        depth, (_, end) = 0, max(claim.added, default=(0, 0))
        for strand, _, count in self._table.place(claim.keys[:end]):
            for start, stop in claim.added:
                if (start := max(start - depth, 0)) < (stop := min(stop - depth, count)):
                    self._assumed.drop(strand, start, stop, stop - start)
            self._table.trim(strand)
            depth += count
        self._retractions += 1

    def fulfil(self, claim: Claim) -> None:
        """The prompt was computed, even if the request that it followed was retracted."""
        if claim.retractions != self._retractions:
            self.claim(claim.keys)
        self.uses += 1
        # Not before now, or a request that the worker refuses would evict from the model.
        self._assumed.age(self.capacity_tokens // self.block_size, self._stored)

    def _after(self, engine_hash: int | None) -> tuple[Strand | None, int]:
        """The strand that holds the block, and the offset just past it."""
        if engine_hash is None:
            return None, 0
        name = self._copies.names.get(engine_hash, engine_hash)
        if (strand := self._where.get(name)) is None:
            return None, 0
        return strand, strand.holdings[self.slot].find(array("Q", (name,)).tobytes()) + 1

    def _store(self, change: Change, above: "WorkerCache | None", aside: bool) -> None:
        hashes, keys, parent = change
        after = self._after(parent)
        if after[0] is None and above:
            after = above._after(parent)
        # `done` counts hashes, so it is negative among the keys that have none.
        before, done = len(self._where), len(hashes) - len(keys)
        for strand, start, stop in self._table.place(keys, *after, aside):
            first, done = done, done + stop - start
            if done > 0:
                self._confirm((strand, start - min(first, 0), stop), hashes[max(first, 0) : done])
                if not start and parent is not None and self.slot in strand.holdings:
                    strand.holdings[self.slot].parent = parent
                parent = hashes[done - 1]
            else:
                self._table.trim(strand)
                parent = None
        self._stored += len(self._where) - before
        self._assumed.age(self.capacity_tokens // self.block_size, self._stored)
        if not self._assumed.blocks:
            self.recent.clear()

    def _confirm(self, span: Span, hashes: Sequence[int]) -> None:
        strand, start, stop = span
        where, names = self._where, self._copies.names
        holding, new = strand.holdings.get(self.slot), dict.fromkeys(hashes, strand)
        taken = holding and holding.states.find(CONFIRMED, start, stop) >= 0
        if (
            not taken
            and len(new) == len(hashes)
            and where.keys().isdisjoint(new)
            and (not names or names.keys().isdisjoint(new))
        ):
            where.update(new)
            self._assumed.confirming(strand, start, stop)
            packed = strand.set(self.slot, start, stop, CONFIRMED).hashes
            if (short := start * HASH_BYTES - len(packed)) > 0:
                packed += bytes(short)
            packed[start * HASH_BYTES : stop * HASH_BYTES] = array("Q", hashes).tobytes()
            self._strands[strand] = None
            return
        for at, block in enumerate(hashes, start):
            if block in where or block in names:
                self._copies.add(block, names.get(block, block))
            elif holding and holding.states.find(CONFIRMED, at, at + 1) >= 0:
                self._copies.add(block, holding.hash_at(at))
            else:
                self._confirm((strand, at, at + 1), (block,))
        self._table.trim(strand)

    def _remove(self, hashes: Sequence[int]) -> None:
        names = self._copies.names
        if names and not names.keys().isdisjoint(hashes):
            hashes = self._copies.remove(hashes)
        # Engines evict a prefix from its end, so backwards they come in the strands' order.
        hashes, done = hashes[::-1], 0
        for strand, group in groupby(list(map(self._where.pop, hashes, repeat(None)))):
            first, done = done, done + len(list(group))
            if strand is not None:
                holding = strand.holdings[self.slot]
                for start, stop in holding.ranges(hashes[first:done]):
                    strand.set(self.slot, start, stop, ABSENT)
                if CONFIRMED not in holding.states:
                    del self._strands[strand]
                self._table.trim(strand)

    def _split(self, head: Strand, at: int, tail: Strand) -> None:
        moved = tail.holdings[self.slot]
        for start, stop in moved.runs(CONFIRMED):
            self._where.update(dict.fromkeys(moved.hashes_in(start, stop), tail))
            self._strands[tail] = None
        if not ((kept := head.holdings.get(self.slot)) and CONFIRMED in kept.states):
            self._strands.pop(head, None)
        self._assumed.split(head, at, tail)
