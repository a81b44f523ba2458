"""KV memory behind the GPU: a worker's host tier, and a pool that workers share.

As under vLLM's OffloadingConnector, a prompt's blocks are written through once it is computed,
and generated tokens are not. Each link carries one transfer at a time, in order of arrival.
"""

import math
import secrets
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmroute_bench.engine.cache import BlockCache, common_prefix
from warmroute_bench.engine.records import Event, Medium, Removed, Request, Stored
from warmroute_bench.profiles import Profile

# A worker that is this far behind with its writes drops new ones.
MAX_WRITE_BACKLOG_SECONDS = 30.0


class PrefixStore:
    """Whole prefixes, least recently used out first and a tail before its head."""

    def __init__(self, blocks: int) -> None:
        self._cache = BlockCache(blocks)

    def depth(self, keys: Sequence[int], limit: int) -> int:
        return self._cache.match(keys, limit).blocks

    def touch(self, keys: Sequence[int], count: int) -> None:
        self._cache.release(self._cache.acquire(self._cache.match(keys, count)))

    def put(self, keys: Sequence[int], count: int) -> tuple[range, list[int]]:
        """Keep as many of the first `count` as fit. Returns new positions and evicted keys."""
        cache = self._cache
        count = min(count, cache.total)
        lease = cache.acquire(cache.match(keys, count))
        new = range(lease.blocks, count)
        evicted = cache.allocate(lease, len(new))
        cache.store(lease, keys[new.start : count])
        cache.release(lease)
        return new, evicted

    def clear(self) -> None:
        self._cache.clear()


@dataclass(slots=True)
class Link:
    free_at: float = 0.0

    def carry(self, seconds: float, now: float) -> float:
        """Returns when the transfer ends."""
        if not seconds:
            return now
        self.free_at = max(self.free_at, now) + seconds
        return self.free_at


class SimPool:
    """Bandwidths are for each direction. They and `up` may be changed at any time."""

    def __init__(
        self,
        capacity_tokens: int,
        bytes_per_second: float,
        total_bytes_per_second: float = math.inf,
        block_size: int = 64,
    ) -> None:
        self.capacity_tokens = capacity_tokens
        self.bytes_per_second = bytes_per_second  # For one worker.
        self.total_bytes_per_second = total_bytes_per_second
        self.block_size = block_size
        self.id = 1 + secrets.randbits(47)  # A float holds it exactly, as a gauge needs.
        self.epoch = 1
        self.up = True
        self.store = PrefixStore(capacity_tokens // block_size)
        self.reads, self.writes = Link(), Link()

    def flush(self) -> None:
        self.store.clear()
        self.epoch += 1


class Found(NamedTuple):
    """Blocks to load, following those that the GPU has."""

    host: int
    pool: int


class _Write(NamedTuple):
    end: float
    request: Request
    blocks: int
    epoch: int


class Offload:
    """One worker's use of the tiers."""

    def __init__(
        self, profile: Profile, block_size: int, host_tokens: int, pool: SimPool | None
    ) -> None:
        if pool and pool.block_size != block_size:
            raise ValueError(f"the pool has blocks of {pool.block_size} tokens, not {block_size}")
        self.host = PrefixStore(host_tokens // block_size) if host_tokens else None
        self.pool = pool
        self.read_tokens = 0  # From the pool, in finished loads.
        self.read_seconds = 0.0
        self._block_size = block_size
        self._block_bytes = block_size * profile.kv_bytes_per_token
        self._copy_seconds = self._block_bytes / (profile.host_bytes_per_second * profile.gpus)
        self._copies, self._reads, self._writes = Link(), Link(), Link()
        self._unwritten: deque[_Write] = deque()
        self._unread: deque[tuple[float, int, float]] = deque()

    @property
    def next_write(self) -> float:
        return self._unwritten[0].end if self._unwritten else math.inf

    def find(self, request: Request, start: int, limit: int) -> Found:
        if request.max_load_tokens is not None:
            limit = min(limit, start + request.max_load_tokens // self._block_size)
        in_host = max(start, self.host.depth(request.keys, limit)) if self.host else start
        in_pool = self.pool.store.depth(request.keys, limit) if self.pool and self.pool.up else 0
        return Found(in_host - start, max(in_pool - in_host, 0))

    def load(self, request: Request, start: int, found: Found, now: float) -> float:
        """Returns when the blocks will be on the GPU."""
        end = now
        if found.host:
            end = self._copies.carry(found.host * self._copy_seconds, now)
        if found.pool and self.pool:
            self.pool.store.touch(request.keys, start + found.host + found.pool)
            begin = max(self._reads.free_at, now)
            read = self._transfer(self._reads, self.pool.reads, found.pool, now)
            self._unread.append((read, found.pool * self._block_size, read - begin))
            end = max(end, read)
        return end

    def keep_in_host(self, request: Request, blocks: int) -> list[Event]:
        if not self.host:
            return []
        new, evicted = self.host.put(request.keys, blocks)
        events: list[Event] = [Removed(evicted, Medium.HOST)] if evicted else []
        return events + _stored(request, new, Medium.HOST)

    def write_through(self, request: Request, now: float) -> list[Event]:
        blocks = min(request.prompt_tokens // self._block_size, len(request.keys))
        pool = self.pool
        if pool and pool.up:
            pool.store.touch(request.keys, blocks)
            present = pool.store.depth(request.keys, blocks)
            for write in self._unwritten:
                present = max(
                    present, common_prefix(write.request.keys, request.keys, write.blocks)
                )
            if present < blocks and self._writes.free_at < now + MAX_WRITE_BACKLOG_SECONDS:
                end = self._transfer(self._writes, pool.writes, blocks - present, now)
                self._unwritten.append(_Write(end, request, blocks, pool.epoch))
        return self.keep_in_host(request, blocks)

    def settle(self, now: float) -> list[Event]:
        """Finish the pool transfers that are due."""
        while self._unread and self._unread[0][0] <= now:
            _, tokens, seconds = self._unread.popleft()
            self.read_tokens += tokens
            self.read_seconds += seconds
        events = []
        while self.pool and self.next_write <= now:
            write = self._unwritten.popleft()
            if self.pool.up and write.epoch == self.pool.epoch:
                new, _ = self.pool.store.put(write.request.keys, write.blocks)
                events += _stored(write.request, new, Medium.POOL)  # Nobody reports evictions.
        return events

    def _transfer(self, own: Link, shared: Link, blocks: int, now: float) -> float:
        assert self.pool
        size = blocks * self._block_bytes
        own.free_at = max(
            own.carry(size / self.pool.bytes_per_second, now),
            shared.carry(size / self.pool.total_bytes_per_second, now),
        )
        return own.free_at


def _stored(request: Request, new: range, medium: Medium) -> list[Event]:
    return [Stored(request, new.start, request.keys[new.start : new.stop], medium)] if new else []
