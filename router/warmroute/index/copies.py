"""The few blocks that an engine holds more than once.

It may store one hash again, or another hash for the same key, since keys leave out media. A block
goes by its first hash, its name, until the last copy under any hash is removed.
"""

from collections import Counter
from collections.abc import Iterable


class Copies:
    def __init__(self) -> None:
        # For each hash of such a block, its name.
        self.names: dict[int, int] = {}
        self._by_hash: Counter[int] = Counter()
        self._by_name: Counter[int] = Counter()

    def count(self, block: int) -> int:
        return self._by_hash[block]

    def add(self, block: int, name: int) -> None:
        if name not in self.names:
            self.names[name] = name
            self._by_hash[name] = self._by_name[name] = 1
        self.names[block] = name
        self._by_hash[block] += 1
        self._by_name[name] += 1

    def remove(self, hashes: Iterable[int]) -> list[int]:
        """Takes one copy of each. Returns the names of the blocks that this leaves without any."""
        gone = []
        for block in hashes:
            if (name := self.names.get(block)) is None:
                gone.append(block)
            elif self._by_hash[block]:
                if not _count_down(self._by_hash, block) and block != name:
                    del self.names[block]
                if not _count_down(self._by_name, name):
                    del self.names[name]
                    gone.append(name)
        return gone

    def history(self) -> tuple[list[tuple[int, int]], list[int]]:
        """What makes these of one copy under each name: hashes and names to add, then removals."""
        added = [(block, self.names[block]) for block in self._by_hash.elements()]
        return added, list(self._by_name)


def _count_down(counts: Counter[int], item: int) -> int:
    if left := counts.pop(item) - 1:
        counts[item] = left
    return left
