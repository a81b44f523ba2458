"""The records in Redis, where every replica adds to them and reads them."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from redis.asyncio import Redis

from warmroute.insights.records import (
    COLUMNS,
    About,
    Break,
    Row,
    Totals,
    Turn,
    row_of,
    summed,
    totals_of,
)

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


_WRITE = Path(__file__).with_name("write.lua").read_text()
_read_about = msgspec.json.Decoder(About).decode
_read_row = msgspec.msgpack.Decoder(list[int | float]).decode
_encode = msgspec.json.Encoder().encode
# Lua counts from 1.
_LOST_COLUMN = COLUMNS.index("tokens_lost") + 1


def _read_totals(packed: bytes) -> Totals:
    return totals_of(_read_row(packed))


def _text(record: msgspec.Struct | float) -> str:
    """Redis's msgpack has no binary type."""
    return _encode(record).decode()


class Store:
    """Every method may raise `RedisError`."""

    def __init__(self, redis: Redis, limits: Limits) -> None:
        self.limits = limits
        self._redis: Any = redis
        self._write = redis.register_script(_WRITE)

    async def write(self, records: Sequence[tuple[About, Turn]]) -> None:
        """One round trip, for a few hundred at most. Turns count in the hour of their writing."""
        latest: dict[str, tuple[About, list[Row], list[str]]] = {}
        by_client: defaultdict[str, list[Row]] = defaultdict(list)
        for about, turn in records:
            by_client[about.client].append(row := row_of(turn))
            _, rows, texts = latest.get(about.id) or (about, [], [])
            rows.append(row)
            texts.append(_text(turn))
            latest[about.id] = about, rows, texts
        clients = {client: summed(rows) for client, rows in by_client.items()}
        now = int(time.time())
        batch = {
            "limits": self.limits._asdict(),
            "now": now,
            "hour": str(now // _HOUR),
            "step": str(now - now % STEP_SECONDS),
            "lost": _LOST_COLUMN,
            "ids": list(latest),
            # Lua is slow to turn a number into the text that a command takes.
            "conversations": [
                (_text(about.last_seen), _text(about), summed(rows), texts)
                for about, rows, texts in latest.values()
            ],
            "clients": clients,
            "all": summed(list(clients.values())),
            "breaks": [
                (turn.tokens.recomputed, _text(Break(about, turn)))
                for about, turn in records
                if turn.broke
            ],
        }
        await self._write(keys=[PREFIX], args=[msgspec.msgpack.encode(batch)])

    async def clients(self) -> dict[str, Row]:
        rows: defaultdict[bytes, list[Row]] = defaultdict(list)
        for hour in await self._hourly("clients", self.limits.seconds, "hgetall"):
            for client, packed in hour.items():
                rows[client].append(_read_row(packed))
        return {client.decode(): summed(hours) for client, hours in rows.items()}

    async def timeline(self) -> dict[int, Row]:
        """At least the last hour's, by the Unix time at which each step begins."""
        hours = await self._hourly("timeline", _HOUR, "hgetall")
        return {int(at): _read_row(packed) for hour in hours for at, packed in hour.items()}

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
