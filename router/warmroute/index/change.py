"""A change to a cache's confirmed blocks, as an event makes it and the record keeps it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warmroute.index.strand import CONFIRMED, Holding, Strand

# Copies of each strand's keys and of one cache's holding, and the strand that it branches from.
Frozen = dict[Strand, tuple[Sequence[int], Holding, Strand | None]]


class Change(NamedTuple):
    """Blocks stored under these engine hashes, or removed if there are no keys.

    The keys go on from the block `parent`, or with None begin a prompt or a strand. The hashes
    belong to the last of them: any keys before those only show the way.
    """

    hashes: Sequence[int]
    keys: Sequence[int]
    parent: int | None = None


def storing(
    keys: Sequence[int], holding: Holding, start: int, stop: int, hashes: Sequence[int]
) -> Change:
    """For a range of a strand. It goes on from the nearest confirmed block before that."""
    start = holding.states.rfind(CONFIRMED, 0, start) + 1
    return Change(hashes, keys[start:stop], holding.parent_of(start))


def rebuilding(frozen: Frozen) -> Iterator[Change]:
    """Each strand comes after the one that it branches from. This empties `frozen`."""
    while frozen:
        line = [frozen.popitem()[1]]
        while (stem := line[-1][2]) is not None and stem in frozen:
            line.append(frozen.pop(stem))
        for keys, holding, _ in reversed(line):
            for start, stop in holding.runs(CONFIRMED):
                yield storing(keys, holding, start, stop, holding.hashes_in(start, stop))
