"""The in-memory index that every request reads."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec

from warmroute.index.cache import WorkerCache
from warmroute.index.pool import PoolHints
from warmroute.index.table import BlockTable, depths, extend
from warmroute.prompt.keys import root_key
from warmroute.prompt.prompt import Prompt


class Holder(Protocol):
    """A worker's three tiers."""

    cache: WorkerCache
    host: WorkerCache
    pool: PoolHints | None


class Match(msgspec.Struct, gc=False):
    """How far into the prompt a worker gets with its GPU cache, then host memory, then the pool."""

    keys: Sequence[int]
    blocks: int
    cached_tokens: int
    host_tokens: int
    pool_tokens: int


class Walk:
    """One prompt's keys in one block size, with what the table and the pools hold of them."""

    __slots__ = ("depths", "keys", "path", "pools")

    def __init__(self, keys: Sequence[int], table: BlockTable) -> None:
        self.keys = keys
        self.path = table.path(keys)
        self.depths = depths(self.path)
        self.pools: dict[PoolHints, int] = {}


class Lookup:
    """What workers hold of one prompt. It is good only until the index next changes."""

    __slots__ = ("_adapter", "_prompt", "_salt", "_table", "walks")

    def __init__(
        self, table: BlockTable, prompt: Prompt, adapter: str | None, salt: str | None
    ) -> None:
        # Workers usually share one model and block size, so the table is walked once.
        self.walks: dict[tuple[str, int], Walk] = {}
        self._table = table
        self._prompt = prompt
        self._adapter = adapter
        self._salt = salt

    def walk(self, cache: WorkerCache) -> Walk:
        model, size = layout = cache.model, cache.block_size
        if (walk := self.walks.get(layout)) is None:
            keys = self._prompt.keys(root_key(model, self._adapter, self._salt), size)
            walk = self.walks[layout] = Walk(keys, self._table)
        return walk

    def matches(self, holders: Iterable[Holder], now: float) -> list[Match]:
        # vLLM always recomputes the last token, and with it the block that it lies in.
        reusable = max(self._prompt.token_count - 1, 0)
        matches = []
        model, size = "", 0
        for holder in holders:
            cache, pool = holder.cache, holder.pool
            if cache.block_size != size or cache.model != model:
                model, size, walk = cache.model, cache.block_size, self.walk(cache)
                keys, most, found = walk.keys, reusable // size, walk.depths.items()
            blocks, slot = 0, cache.slot
            for depth, slots in found:
                if slots >> slot & 1:
                    blocks = depth
                    break
            cached = hosted = (blocks if blocks < most else most) * size
            if holder.host.confirmed_blocks:
                hosted = min(extend(walk.path, blocks, holder.host.slot), most) * size
            pooled = hosted
            # vLLM's hashes name an adapter's path and not its weights, so the pool skips those.
            if pool and self._adapter is None:
                if pool not in walk.pools:
                    walk.pools[pool] = min(pool.depth(keys, now), most) * size
                pooled = max(hosted, walk.pools[pool])
            matches.append(Match(keys, blocks, cached, hosted, pooled))
        return matches


class Index:
    def __init__(self) -> None:
        self._table = BlockTable()
        self._slots = 0

    def __len__(self) -> int:
        return len(self._table)

    def add_cache(self) -> WorkerCache:
        # The lowest free slot, so that masks stay short however often workers are replaced.
        bit = ~self._slots & (self._slots + 1)
        self._slots |= bit
        return WorkerCache(self._table, bit.bit_length() - 1)

    def remove_cache(self, cache: WorkerCache) -> None:
        cache.reset(cache.model, cache.block_size, 0)
        self._slots &= ~(1 << cache.slot)
        del self._table.on_split[cache.slot]

    def lookup(self, prompt: Prompt, adapter: str | None, salt: str | None) -> Lookup:
        return Lookup(self._table, prompt, adapter, salt)
