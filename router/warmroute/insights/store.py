"""The records in Redis, where every replica adds to them and reads them."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from redis.asyncio import Redis

from warmroute.insights.causes import Cause
from warmroute.insights.records import About, Break, Totals, Turn, add, totals_of

# The braces keep all keys in one slot of a cluster.
PREFIX = "warmroute:1:{insights}:"
STEP_SECONDS = 10
_HOUR = 3600
_SEARCH_STEP = 1000

Order = Literal["recent", "lost"]


class Limits(NamedTuple):
    seconds: int
    conversations: int = 20_000
    turns: int = 250_000
    turns_per_conversation: int = 500
    breaks_per_hour: int = 100
    clients_per_hour: int = 64


_WRITE = """
local batch = cmsgpack.unpack(ARGV[1])
local prefix, limits = KEYS[1], batch.limits
local about, totals, stored = prefix .. 'about', prefix .. 'totals', prefix .. 'stored'
local recent, lost = prefix .. 'recent', prefix .. 'lost'

local function add(key, field, more)
  local packed = redis.call('HGET', key, field)
  local sums = packed and cmsgpack.unpack(packed) or {}
  for name, value in pairs(more) do sums[name] = (sums[name] or 0) + value end
  redis.call('HSET', key, field, cmsgpack.pack(sums))
  return sums
end

local count = tonumber(redis.call('GET', stored)) or 0
for _, entry in ipairs(batch.conversations) do
  local id, seen, text, more, turns = unpack(entry)
  local sums, list = add(totals, id, more), prefix .. 'turns:' .. id
  redis.call('HSET', about, id, text)
  redis.call('ZADD', recent, seen, id)
  redis.call('ZADD', lost, sums.tokens_lost or 0, id)
  local most = limits.turns_per_conversation
  if redis.call('RPUSH', list, unpack(turns)) > most then redis.call('LTRIM', list, -most, -1) end
  redis.call('EXPIRE', list, limits.seconds)
  count = count + math.min(sums.turns, most) - math.min(sums.turns - more.turns, most)
end

for _ = 1, 2000 do
  local oldest = redis.call('ZRANGE', recent, 0, 0, 'WITHSCORES')
  local id = oldest[1]
  if not id then count = 0 break end
  if count <= limits.turns and tonumber(oldest[2]) > batch.now - limits.seconds
    and redis.call('ZCARD', recent) <= limits.conversations then break end
  local packed = redis.call('HGET', totals, id)
  local turns = packed and cmsgpack.unpack(packed).turns or 0
  count = count - math.min(turns, limits.turns_per_conversation)
  redis.call('DEL', prefix .. 'turns:' .. id)
  for _, key in ipairs({about, totals}) do redis.call('HDEL', key, id) end
  for _, key in ipairs({recent, lost}) do redis.call('ZREM', key, id) end
end
redis.call('SET', stored, count)

local clients, timeline = prefix .. 'clients:' .. batch.hour, prefix .. 'timeline:' .. batch.hour
for client, more in pairs(batch.clients) do
  local room = redis.call('HLEN', clients) < limits.clients_per_hour
  add(clients, (room or redis.call('HEXISTS', clients, client) == 1) and client or 'other', more)
end
add(timeline, batch.step, batch.all)

local breaks = prefix .. 'breaks:' .. batch.hour
for _, entry in ipairs(batch.breaks) do redis.call('ZADD', breaks, entry[1], entry[2]) end
redis.call('ZREMRANGEBYRANK', breaks, 0, -limits.breaks_per_hour - 1)

for _, key in ipairs({about, totals, stored, recent, lost, clients, timeline, breaks}) do
  redis.call('EXPIRE', key, limits.seconds)
end
"""

_read_about = msgspec.json.Decoder(About).decode
_read_totals = msgspec.msgpack.Decoder(dict[str, int | float]).decode


def _text(record: msgspec.Struct) -> str:
    """Redis's msgpack has no binary type."""
    return msgspec.json.encode(record).decode()


class Store:
    """Every method may raise `RedisError`."""

    def __init__(self, redis: Redis, limits: Limits) -> None:
        self.limits = limits
        self._redis: Any = redis
        self._write = redis.register_script(_WRITE)

    async def write(self, records: Sequence[tuple[About, Turn]]) -> None:
        """One round trip. Turns count towards the hour and step in which they are written."""
        latest = {about.id: about for about, _ in records}
        turns: defaultdict[str, list[Turn]] = defaultdict(list)
        by_client: defaultdict[str, list[Turn]] = defaultdict(list)
        for about, turn in records:
            turns[about.id].append(turn)
            by_client[about.client].append(turn)
        clients = {client: totals_of(theirs) for client, theirs in by_client.items()}
        overall: Totals = {}
        for totals in clients.values():
            add(overall, totals)
        now = int(time.time())
        batch = {
            "limits": self.limits._asdict(),
            "now": now,
            "hour": str(now // _HOUR),
            "step": str(now - now % STEP_SECONDS),
            "conversations": [
                (key, about.last_seen, _text(about), totals_of(own), [*map(_text, own)])
                for (key, about), own in zip(latest.items(), turns.values(), strict=True)
            ],
            "clients": clients,
            "all": overall,
            "breaks": [
                (turn.tokens.recomputed, _text(Break(about, turn)))
                for about, turn in records
                if turn.cause is not Cause.NONE
            ],
        }
        await self._write(keys=[PREFIX], args=[msgspec.msgpack.encode(batch)])

    async def clients(self) -> dict[str, Totals]:
        merged: defaultdict[str, Totals] = defaultdict(dict)
        for hour in await self._hourly("clients", self.limits.seconds, "hgetall"):
            for client, totals in hour.items():
                add(merged[client.decode()], _read_totals(totals))
        return merged

    async def timeline(self) -> dict[int, Totals]:
        """At least the last hour's, by the Unix time at which each step begins."""
        hours = await self._hourly("timeline", _HOUR, "hgetall")
        return {int(at): _read_totals(totals) for hour in hours for at, totals in hour.items()}

    async def breaks(self, count: int) -> list[Break]:
        """Those that recomputed most."""
        hours = await self._hourly("breaks", self.limits.seconds, "zrevrange", 0, count - 1, True)
        worst = sorted((entry for hour in hours for entry in hour), key=lambda entry: -entry[1])
        return [msgspec.json.decode(text, type=Break) for text, _ in worst[:count]]

    async def conversations(
        self, order: Order, search: str, offset: int, count: int
    ) -> tuple[int, list[tuple[About, Totals]]]:
        """How many there are, and one page of them."""
        if search:
            ids = await self._search(order, search.casefold())
            total, ids = len(ids), ids[offset : offset + count]
        else:
            total = await self._redis.zcard(PREFIX + order)
            ids = await self._redis.zrevrange(PREFIX + order, offset, offset + count - 1)
        return total, await self._summaries(ids) if ids else []

    async def conversation(self, key: str) -> tuple[About, Totals, list[Turn]] | None:
        async with self._redis.pipeline() as both:
            both.hget(PREFIX + "about", key).hget(PREFIX + "totals", key)
            about, totals, turns = await both.lrange(f"{PREFIX}turns:{key}", 0, -1).execute()
        if not (about and totals and turns):
            return None
        turns = msgspec.json.decode(b"[%s]" % b",".join(turns), type=list[Turn])
        return _read_about(about), _read_totals(totals), turns

    async def _search(self, order: Order, search: str) -> list[bytes]:
        ids, found = await self._redis.zrevrange(PREFIX + order, 0, -1), []
        for start in range(0, len(ids), _SEARCH_STEP):
            texts = await self._redis.hmget(PREFIX + "about", ids[start : start + _SEARCH_STEP])
            for about in map(_read_about, filter(None, texts)):
                if search in f"{about.id}\n{about.name}\n{about.client}".casefold():
                    found.append(about.id.encode())
        return found

    async def _summaries(self, ids: list[bytes]) -> list[tuple[About, Totals]]:
        async with self._redis.pipeline() as both:
            rows = await both.hmget(PREFIX + "about", ids).hmget(PREFIX + "totals", ids).execute()
        return [(_read_about(a), _read_totals(t)) for a, t in zip(*rows, strict=True) if a and t]

    async def _hourly(self, name: str, seconds: int, command: str, *arguments: Any) -> list[Any]:
        now = int(time.time())
        async with self._redis.pipeline(transaction=False) as pipeline:
            for hour in range((now - seconds) // _HOUR, now // _HOUR + 1):
                getattr(pipeline, command)(f"{PREFIX}{name}:{hour}", *arguments)
            return list(await pipeline.execute())
