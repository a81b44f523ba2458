"""Keeps replicas from counting one edit twice.

Each compares a turn with the last one that it saw itself, so each would find the edit. The first to
find it leaves a hash of the edited prompt in Redis. A later turn that begins with that prompt has
only grown since. Such claims share a fixed number of slots, so they need no clearing away.
"""

import asyncio
import secrets
import time
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis
from xxhash import xxh3_64_intdigest

from warmroute.index.urls import REDIS_ERRORS
from warmroute.insights.diagnosis import ENDING_TOKENS
from warmroute.insights.seen import Seen
from warmroute.insights.store import PREFIX
from warmroute.prompt.keys import TOKEN_BYTES

_KEY = PREFIX + "claims"
_SLOTS = 65_536
_KEEP_SECONDS = 3600
# After a failure, so that breaks do not each wait for a timeout.
_RETRY_SECONDS = 30.0


class _Claim(NamedTuple):
    replica: int
    tokens: int
    digest: int


class Repeats:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis
        self._replica = secrets.randbits(32)
        self._retry_at = 0.0

    async def counted_elsewhere(self, seen: Seen, first_changed: int | None) -> bool:
        """Claims a turn's edit, and says whether another replica had done so before."""
        if time.monotonic() < self._retry_at:
            return False
        tokens = max(seen.tokens - ENDING_TOKENS, 0)
        claim = _Claim(self._replica, tokens, await asyncio.to_thread(_digest, seen, tokens))
        last = await self._swap((seen.identity.key ^ seen.opening) % _SLOTS, claim)
        if last is None or last.replica == self._replica or first_changed is None:
            return False
        # It is counted in the worker's tokens, and ours may be stand-ins.
        changed = first_changed * seen.tokens // max(seen.visit.prompt_tokens, 1)
        if not changed < last.tokens <= seen.tokens:
            return False
        return await asyncio.to_thread(_digest, seen, last.tokens) == last.digest

    async def _swap(self, slot: int, claim: _Claim) -> _Claim | None:
        try:
            async with self._redis.pipeline() as atomic:
                atomic.hget(_KEY, slot).hset(_KEY, slot, msgspec.msgpack.encode(claim))
                packed, *_ = await atomic.expire(_KEY, _KEEP_SECONDS).execute()
        except REDIS_ERRORS:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return None
        return msgspec.msgpack.decode(packed, type=_Claim) if packed else None


def _digest(seen: Seen, tokens: int) -> int:
    seed = xxh3_64_intdigest(msgspec.json.encode(seen.model), seen.identity.key)
    return xxh3_64_intdigest(memoryview(seen.request.prompt.packed)[: tokens * TOKEN_BYTES], seed)
