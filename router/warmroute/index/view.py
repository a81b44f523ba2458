"""The in-memory index that every request reads."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from warmroute.index.cache import WorkerCache
from warmroute.index.table import BlockTable
from warmroute.prompt.keys import root_key
from warmroute.prompt.prompt import Prompt


class Match(NamedTuple):
    keys: Sequence[int]
    blocks: int
    cached_tokens: int


class Index:
    def __init__(self) -> None:
        self._table = BlockTable()
        self._workers = 0

    def __len__(self) -> int:
        return len(self._table)

    def add_worker(self) -> WorkerCache:
        bit = 1 << self._workers
        self._workers += 1
        return WorkerCache(self._table, bit)

    def lookup(
        self, prompt: Prompt, adapter: str | None, salt: str | None, caches: Iterable[WorkerCache]
    ) -> list[Match]:
        """How much of the prompt each of the caches holds."""
        # Workers usually share one model and block size, so the table is walked once.
        walks: dict[tuple[str, int], tuple[Sequence[int], dict[int, int]]] = {}
        # vLLM always recomputes the last token, and with it the block that it lies in.
        reusable = max(prompt.token_count - 1, 0)
        matches = []
        for cache in caches:
            size = cache.block_size
            if (walk := walks.get((cache.model, size))) is None:
                keys = prompt.keys(root_key(cache.model, adapter, salt), size)
                walk = walks[cache.model, size] = keys, self._table.depths(keys)
            blocks = walk[1].get(cache.bit, 0)
            matches.append(Match(walk[0], blocks, min(blocks, reusable // size) * size))
        return matches
