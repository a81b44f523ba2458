"""Keeps replicas from counting one edit twice.

Each compares a turn with the last one that it saw itself, so each would find the edit. The first to
find it leaves a hash of the edited prompt in Redis. A later turn that begins with that prompt has
only grown since. Such claims share a fixed number of slots, so they need no clearing away.
"""

import secrets
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis
from xxhash import xxh3_64_intdigest

from warmroute.insights.diagnosis import ENDING_TOKENS
from warmroute.insights.seen import Seen
from warmroute.insights.store import PREFIX
from warmroute.prompt.keys import TOKEN_BYTES

_KEY = PREFIX + "claims"
_SLOTS = 65_536
_KEEP_SECONDS = 3600


class Claim(NamedTuple):
    replica: int
    tokens: int
    digest: int


class Repeats:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis
        self._replica = secrets.randbits(32)

    def claim_of(self, seen: Seen) -> Claim:
        """It hashes the whole prompt, as `covers` does, so both are for a thread."""
        tokens = max(seen.tokens - ENDING_TOKENS, 0)
        return Claim(self._replica, tokens, _digest(seen, tokens))

    async def swap(self, seen: Seen, claim: Claim) -> Claim | None:
        """Returns the claim before it, if that was another replica's. May raise `RedisError`."""
        slot = (seen.identity.key ^ seen.opening) % _SLOTS
        async with self._redis.pipeline() as atomic:
            atomic.hget(_KEY, slot).hset(_KEY, slot, msgspec.msgpack.encode(claim))
            packed, *_ = await atomic.expire(_KEY, _KEEP_SECONDS).execute()
        last = msgspec.msgpack.decode(packed, type=Claim) if packed else None
        return last if last and last.replica != self._replica else None


def covers(claim: Claim, seen: Seen, first_changed: int) -> bool:
    """Whether the claimed prompt had this change already, and the turn only adds to it."""
    # Stand-in tokens are not those that `first_changed` counts.
    changed = first_changed * seen.tokens // max(seen.visit.prompt_tokens, 1)
    return changed < claim.tokens <= seen.tokens and _digest(seen, claim.tokens) == claim.digest


def _digest(seen: Seen, tokens: int) -> int:
    seed = xxh3_64_intdigest(msgspec.json.encode(seen.model), seen.identity.key)
    return xxh3_64_intdigest(memoryview(seen.request.prompt.packed)[: tokens * TOKEN_BYTES], seed)
