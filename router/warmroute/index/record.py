"""The index's record in Redis, from which a new or restarted router learns the caches.

Each worker has one list: a snapshot, then the changes since, each entry with the position in
the event stream that it reaches. The router that holds the worker's lease appends, and starts
the list afresh when the changes outweigh the snapshot. Entries hold hashes, never tokens.
"""

import asyncio
import logging
import secrets
from array import array
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from itertools import chain, repeat
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

import msgspec
from redis.asyncio import Redis

from warmroute.index.cache import WorkerCache
from warmroute.index.change import Change
from warmroute.index.follower import Follower, Position
from warmroute.index.urls import REDIS_ERRORS, cancelled

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# A worker can replay over a minute of events, which covers both a write and a lease that is lost.
FLUSH_SECONDS = 1.0
_LEASE_SECONDS = 30
_CHANGES_PER_PAUSE = 100
# Lets the lists of workers that are gone for good expire.
_KEEP_SECONDS = 24 * 3600
_MIN_CHANGE_BYTES = 64 * 1024

# Writes nothing, and returns 0, if another router holds the lease or the list is not as we left it.
_WRITE = """
local router, entry, length = ARGV[1], ARGV[2], tonumber(ARGV[3])
local holder = redis.call('GET', KEYS[2])
if holder and holder ~= router then return 0 end
if length == 0 then
  redis.call('DEL', KEYS[1])
elseif not holder or redis.call('LLEN', KEYS[1]) ~= length then
  return 0
end
if entry ~= '' then redis.call('RPUSH', KEYS[1], entry) end
redis.call('EXPIRE', KEYS[1], ARGV[5])
redis.call('SET', KEYS[2], router, 'EX', ARGV[4])
return 1
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class _Entry(msgspec.Struct, array_like=True):
    model: str
    started: float | None
    block_size: int
    group: int | None
    position: Position | None
    # Whether it is in host memory, and the fields of a `Change`.
    changes: list[tuple[bool, bytes, bytes, int | None]]


# Workers load one after another, or each turn of the loop would have a slice of them all.
_loading: WeakKeyDictionary[Redis, asyncio.Lock] = WeakKeyDictionary()
_T = TypeVar("_T")
_decode = msgspec.msgpack.Decoder(_Entry).decode


async def _paced(changes: Iterable[_T]) -> AsyncIterator[_T]:
    """Lets requests through while a large cache is written or loaded."""
    for number, change in enumerate(changes, 1):
        yield change
        if not number % _CHANGES_PER_PAUSE:
            await asyncio.sleep(0)


def _pack(numbers: Iterable[int]) -> bytes:
    return array("Q", numbers).tobytes()


class WorkerRecord:
    """The record of one run of one worker; `started` is its process's start time."""

    def __init__(
        self, redis: Redis, worker_id: str, started: float | None, follower: Follower
    ) -> None:
        self._redis = redis
        self._started = started
        self._follower = follower
        # The braces keep both keys in one slot of a cluster.
        prefix = f"warmroute:{FORMAT_VERSION}:{{{worker_id}}}"
        self._list, self._lease = f"{prefix}:blocks", f"{prefix}:lease"
        self._router = secrets.token_hex(8)
        self._length = 0
        self._room = 0
        self._written: Position | None = None
        self._renew_at = 0.0

    async def load(self) -> None:
        """Fill the follower from the record, if that describes this run of the worker."""
        try:
            stored = cast(list[bytes], await self._redis.lrange(self._list, 0, -1))
            async with _loading.setdefault(self._redis, asyncio.Lock()):
                await self._fill([_decode(entry) for entry in stored])
        except (*REDIS_ERRORS, msgspec.DecodeError) as error:
            log.warning("could not read the index record, so events rebuild it: %s", error)

    async def _fill(self, entries: list[_Entry]) -> None:
        follower, cache = self._follower, self._follower.cache
        if not entries or (entries[-1].model, entries[-1].started) != (cache.model, self._started):
            return
        last = entries[-1]
        cache.clear()
        cache.block_size = last.block_size
        follower.group, follower.position = last.group, last.position
        changes = ((entry is entries[0], *change) for entry in entries for change in entry.changes)
        async for in_snapshot, on_host, hashes, keys, parent in _paced(changes):
            change = Change(array("Q", hashes).tolist(), array("Q", keys), parent)
            (follower.host if on_host else cache).apply(change, cache, aside=in_snapshot)

    async def keep(self) -> None:
        """Write changes until cancelled, then hand the lease back."""
        failing = False
        try:
            while not cancelled():
                try:
                    await self.flush()
                    failing = False
                except REDIS_ERRORS as error:
                    if not failing:
                        log.warning("cannot write the index record; routing goes on: %s", error)
                    failing = True
                await asyncio.sleep(FLUSH_SECONDS)
        finally:
            with suppress(*REDIS_ERRORS):
                if not failing:
                    await self.flush()
                    await self._redis.eval(_RELEASE, 1, self._lease, self._router)

    async def flush(self) -> None:
        follower = self._follower
        now = asyncio.get_running_loop().time()
        unchanged = self._written == follower.position and follower.journal == []
        if (unchanged or not self._length) and now < self._renew_at:
            if not self._length:
                follower.journal = None
            return
        self._renew_at = now + _LEASE_SECONDS / 3
        # Zero until this write succeeds: after a failure, only a snapshot is safe.
        length, self._length = self._length, 0
        if not length:
            follower.journal = None
            if await self._redis.get(self._lease) not in (None, self._router.encode()):
                return
        changes: Iterable[tuple[WorkerCache, Change]] = follower.journal or ()
        if whole := follower.journal is None or self._room <= 0:
            tiers = follower.cache, follower.host
            length, changes = 0, chain(*[zip(repeat(tier), tier.snapshot()) for tier in tiers])
        follower.journal, self._written = [], follower.position
        entry = b"" if unchanged and not whole else await self._entry(changes)
        self._room = max(len(entry), _MIN_CHANGE_BYTES) if whole else self._room - len(entry)
        keys = (self._list, self._lease)
        args = (self._router, entry, length, _LEASE_SECONDS, _KEEP_SECONDS)
        if await self._redis.eval(_WRITE, len(keys), *keys, *args):
            self._length = length + bool(entry)
        else:
            self._renew_at = now

    async def _entry(self, changes: Iterable[tuple[WorkerCache, Change]]) -> bytes:
        follower, cache = self._follower, self._follower.cache
        # Before any pause, in which the follower may go on.
        entry = _Entry(
            cache.model, self._started, cache.block_size, follower.group, follower.position, []
        )
        async for tier, (hashes, keys, parent) in _paced(changes):
            entry.changes.append((tier is follower.host, _pack(hashes), _pack(keys), parent))
        return msgspec.msgpack.encode(entry)
