"""The in-memory index that every request reads."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from warmroute.index.cache import WorkerCache
from warmroute.index.pool import PoolHints
from warmroute.index.table import BlockTable
from warmroute.prompt.keys import root_key
from warmroute.prompt.prompt import Prompt


class Holder(Protocol):
    """A worker's three tiers."""

    cache: WorkerCache
    host: WorkerCache
    pool: PoolHints | None


class Match(NamedTuple):
    """How far into the prompt a worker gets with its GPU cache, then host memory, then the pool."""

    keys: Sequence[int]
    blocks: int
    cached_tokens: int
    host_tokens: int
    pool_tokens: int


class _Walk:
    """One prompt's keys in one block size, with what the table and the pools hold of them."""

    def __init__(self, keys: Sequence[int], table: BlockTable) -> None:
        self.keys = keys
        self.depths = table.depths(keys)
        self.pools: dict[PoolHints, int] = {}


class Index:
    def __init__(self) -> None:
        self._table = BlockTable()
        self._bits = 0

    def __len__(self) -> int:
        return len(self._table)

    def add_cache(self) -> WorkerCache:
        # The lowest free bit, so that masks stay short however often workers are replaced.
        bit = ~self._bits & (self._bits + 1)
        self._bits |= bit
        return WorkerCache(self._table, bit)

    def remove_cache(self, cache: WorkerCache) -> None:
        cache.reset(cache.model, cache.block_size, 0)
        self._bits &= ~cache.bit

    def lookup(
        self,
        prompt: Prompt,
        adapter: str | None,
        salt: str | None,
        holders: Iterable[Holder],
        now: float,
    ) -> list[Match]:
        # Workers usually share one model and block size, so the table is walked once.
        walks: dict[tuple[str, int], _Walk] = {}
        # vLLM always recomputes the last token, and with it the block that it lies in.
        reusable = max(prompt.token_count - 1, 0)
        matches = []
        for holder in holders:
            cache, pool = holder.cache, holder.pool
            size = cache.block_size
            if (walk := walks.get((cache.model, size))) is None:
                keys = prompt.keys(root_key(cache.model, adapter, salt), size)
                walk = walks[cache.model, size] = _Walk(keys, self._table)
            pooled = hosted = blocks = walk.depths.get(cache.bit, 0)
            if holder.host.confirmed_blocks:
                hosted = pooled = self._table.extend(walk.keys, blocks, holder.host.bit)
            # vLLM's hashes name an adapter's path and not its weights, so the pool skips those.
            if pool and adapter is None:
                if pool not in walk.pools:
                    walk.pools[pool] = pool.depth(walk.keys, now)
                pooled = max(hosted, walk.pools[pool])
            most = reusable // size
            matches.append(
                Match(
                    walk.keys,
                    blocks,
                    min(blocks, most) * size,
                    min(hosted, most) * size,
                    min(pooled, most) * size,
                )
            )
        return matches
