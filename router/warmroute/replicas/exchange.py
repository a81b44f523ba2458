"""Carries news between replicas over one Redis stream. No request waits on it."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from typing import Any, Self

import msgspec
from redis.asyncio import Redis

from warmroute.index.urls import REDIS_ERRORS, cancelled
from warmroute.proxy.stored import Holder
from warmroute.replicas.books import Books
from warmroute.replicas.news import Order, decode_news
from warmroute.tasks import keep_running, stop

log = logging.getLogger(__name__)

# The format version is part of the names. The braces keep both in one slot of a cluster.
_STREAM = "warmroute:1:{replicas}:news"
_ORDERS = "warmroute:1:{replicas}:orders"
_RESPONSE = "warmroute:1:response:"
_RESPONSE_SECONDS = 6 * 3600
_HEARTBEAT_SECONDS = 1.0
# News is batched for this long. A lone replica only leaves history for one that starts later.
_BATCH_SECONDS = 0.01
_LONE_BATCH_SECONDS = 0.25
_HISTORY = 5000
_KEEP_SECONDS = 3600
_UNREADABLE = (msgspec.DecodeError, RecursionError)

_decode_order = msgspec.msgpack.Decoder(Order).decode


class Exchange:
    def __init__(self, redis: Redis, books: Books) -> None:
        self.changed = asyncio.Event()
        self._redis: Any = redis
        self._books = books
        self._last_id: bytes | None = None
        # What to add to a stream id's time to get our own clock's.
        self._offset = 0.0
        self._heard_at = 0.0
        self._orders: dict[str, Order] = {}
        self._responses: deque[tuple[str, Holder]] = deque(maxlen=_HISTORY)
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        with suppress(*REDIS_ERRORS):
            await self._catch_up()
        self._tasks = [
            keep_running(self._speak, "telling replicas of our load"),
            keep_running(self._listen, "listening to replicas"),
        ]
        return self

    async def __aexit__(self, *_: object) -> None:
        await stop(self._tasks)
        # So that the others need not wait for our silence to drop our load.
        with suppress(*REDIS_ERRORS):
            await self._send()

    def order(self, order: Order) -> None:
        """An operator's wish. It is also kept apart from the stream, whose history is short."""
        self._orders[order.url] = order
        self._books.unsent.append(order)
        self.changed.set()

    def register(self, response_id: str, holder: Holder) -> None:
        self._responses.append((response_id, holder))
        self.changed.set()

    async def holder_of(self, response_id: str) -> Holder | None:
        with suppress(*REDIS_ERRORS, msgspec.DecodeError):
            if packed := await self._redis.get(_RESPONSE + response_id):
                return msgspec.msgpack.decode(packed, type=Holder)
        return None

    async def _send(self) -> bytes:
        orders, responses = dict(self._orders), list(self._responses)
        self._responses.clear()
        news = self._books.news(time.monotonic())
        try:
            async with self._redis.pipeline(transaction=False) as pipeline:
                pipeline.xadd(_STREAM, {b"": msgspec.msgpack.encode(news)}, maxlen=_HISTORY)
                for subject, order in orders.items():
                    pipeline.hset(_ORDERS, subject, msgspec.msgpack.encode(order))
                for made, holder in responses:
                    pipeline.set(
                        _RESPONSE + made, msgspec.msgpack.encode(holder), ex=_RESPONSE_SECONDS
                    )
                pipeline.expire(_STREAM, _KEEP_SECONDS).expire(_ORDERS, _KEEP_SECONDS)
                entry: bytes = (await pipeline.execute())[0]
        except BaseException:
            self._books.unsent.extendleft(reversed(news.events))
            self._responses.extendleft(reversed(responses))
            raise
        self._offset = time.monotonic() - _seconds(entry)
        self._orders = {k: order for k, order in self._orders.items() if orders.get(k) is not order}
        return entry

    async def _speak(self) -> None:
        while not cancelled():
            self.changed.clear()
            try:
                await self._send()
            except REDIS_ERRORS:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
            await asyncio.sleep(_BATCH_SECONDS if self._books.peers else _LONE_BATCH_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), _HEARTBEAT_SECONDS)

    async def _catch_up(self) -> None:
        """Hear what was said before we listened, or while Redis was out of reach."""
        ours = await self._send()
        history = await self._redis.xrange(_STREAM, b"(" + (self._last_id or b"0-0"), ours)
        for order in await self._redis.hvals(_ORDERS):
            with suppress(*_UNREADABLE):
                self._books.apply(_decode_order(order), time.monotonic())
        self._hear(history)
        self._last_id = ours

    async def _listen(self) -> None:
        behind = self._last_id is None
        while not cancelled():
            try:
                if behind:
                    await self._catch_up()
                    log.info("sharing load with other replicas again")
                    behind = False
                block = int(_HEARTBEAT_SECONDS * 1000)
                found = await self._redis.xread({_STREAM: self._last_id}, block=block)
                self._hear(found[0][1] if found else [])
                # Our own heartbeat should have come back. A new server may number from earlier.
                behind = not found and time.monotonic() - self._heard_at > 3 * _HEARTBEAT_SECONDS
            except REDIS_ERRORS as error:
                if not behind:
                    log.warning("cannot reach other replicas; routing on our own load: %s", error)
                behind = True
                self._books.settle(time.monotonic())
                await asyncio.sleep(_HEARTBEAT_SECONDS)

    def _hear(self, entries: list[tuple[bytes, dict[bytes, bytes]]]) -> None:
        now = time.monotonic()
        for entry, fields in entries:
            self._last_id, self._heard_at = entry, now
            with suppress(*_UNREADABLE, KeyError):
                self._books.hear(decode_news(fields[b""]), min(_seconds(entry) + self._offset, now))
        self._books.settle(now)


def _seconds(entry: bytes) -> float:
    return int(entry.partition(b"-")[0]) / 1000
