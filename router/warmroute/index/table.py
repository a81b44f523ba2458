"""The tree of all blocks that any cache holds, cut into strands.

A key is in one strand only. It either begins that strand or comes after its parent there, so a
prompt is followed by looking up only the keys at which it changes strand. The cost of that grows
with neither the prompt nor the fleet.
"""

from array import array
from collections.abc import Callable, Sequence

from warmroute.index.strand import ABSENT, Strand

# A new branch takes over its strand, if that displaces no more blocks than this. Otherwise a
# conversation would change strand at each reply that its next prompt spells differently.
_MOST_DISPLACED = 4096

# A strand, and the start and stop of some of its blocks.
Span = tuple[Strand, int, int]
# The strands that a prompt goes through, with how many leading blocks of each it has.
Path = list[tuple[Strand, int]]


class BlockTable:
    def __init__(self) -> None:
        # By slot: whom to tell that blocks of theirs moved from a strand, at an offset, to another.
        self.on_split: dict[int, Callable[[Strand, int, Strand], None]] = {}
        self._strands: dict[int, Strand] = {}

    def __len__(self) -> int:
        return sum(len(strand.keys) for strand in self._strands.values())

    def path(self, keys: Sequence[int]) -> Path:
        path, at = [], 0
        while at < len(keys) and (strand := self._strands.get(keys[at])) is not None:
            count = strand.common(0, keys, at)
            path.append((strand, count))
            at += count
        return path

    def place(
        self, keys: Sequence[int], strand: Strand | None = None, stop: int = 0, aside: bool = False
    ) -> list[Span]:
        """Where the keys are, adding those that are new. They follow `strand.keys[stop - 1]`.

        With `aside`, a new branch displaces nothing. The caller must `trim` a strand whose end it
        leaves without a holder.
        """
        spans: list[Span] = []
        at = 0
        while at < len(keys):
            key = keys[at]
            if strand is not None and stop < len(strand.keys) and strand.keys[stop] == key:
                start, count = stop, strand.common(stop, keys, at)
            elif key in self._strands:
                strand = self._strands[key]
                start, count = 0, strand.common(0, keys, at)
            else:
                new = self._until_known(keys[at:])
                if strand is None or len(strand.keys) - stop > (0 if aside else _MOST_DISPLACED):
                    strand = self._strands[key] = Strand(array("Q", new), {}, {})
                    stop = 0
                else:
                    if stop < len(strand.keys):
                        self._split(strand, stop)
                    strand.keys.extend(new)
                start, count = stop, len(new)
            at, stop = at + count, start + count
            if start and spans:
                start = spans.pop()[1]
            spans.append((strand, start, stop))
        return spans

    def trim(self, strand: Strand) -> None:
        """Drops the blocks at its end that nobody holds."""
        keys, longest = strand.keys, 0
        for holding in strand.holdings.values():
            if len(holding.states) > longest:
                longest = len(holding.states)
        if longest < len(keys):
            if not longest and self._strands.get(keys[0]) is strand:
                del self._strands[keys[0]]
            del keys[longest:]

    def _until_known(self, keys: Sequence[int]) -> Sequence[int]:
        """What came after a hole may still be here."""
        if self._strands.keys().isdisjoint(keys):
            return keys
        return keys[: next(at for at, key in enumerate(keys) if key in self._strands)]

    def _split(self, strand: Strand, at: int) -> None:
        tail = strand.split(at)
        self._strands[tail.keys[0]] = tail
        for slot in tail.holdings:
            self.on_split[slot](strand, at, tail)


def depths(path: Path) -> dict[int, int]:
    """For each number of leading blocks but 0, which slots hold so many, as a bit mask."""
    found: dict[int, int] = {}
    depth, slots = 0, -1
    for strand, count in path:
        going = 0
        for lead, holders in strand.leads.items():
            if holders := holders & slots:
                slots ^= holders
                if lead < count:
                    found[depth + lead] = holders
                else:
                    going |= holders
        if slots and depth:
            found[depth] = slots
        if not going:
            return found
        slots, depth = going, depth + count
    if depth:
        found[depth] = slots
    return found


def extend(path: Path, depth: int, slot: int) -> int:
    """How far one cache continues a prefix whose first `depth` blocks are elsewhere."""
    before = 0
    for strand, count in path:
        if depth < before + count:
            if (holding := strand.holdings.get(slot)) is None:
                break
            if (hole := holding.states.find(ABSENT, depth - before, count)) >= 0:
                return before + hole
            if len(holding.states) < count:
                return max(depth, before + len(holding.states))
            depth = before + count
        before += count
    return depth
