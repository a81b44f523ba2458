"""All workers, and the background tasks that keep their health and their index current."""

import asyncio
import logging
from contextlib import suppress
from types import TracebackType
from typing import Self

import aiohttp
from redis.asyncio import Redis

from warmroute.api import Body
from warmroute.fleet.client import WorkerClient
from warmroute.fleet.monitor import Engine, Monitor
from warmroute.fleet.readers import Readers
from warmroute.fleet.worker import Worker, usable
from warmroute.index.follower import Follower
from warmroute.index.record import WorkerRecord
from warmroute.index.sockets import EventSockets, EventSource
from warmroute.index.subscriber import Subscriber
from warmroute.scheduling.scheduler import Scheduler
from warmroute.settings import Settings, reveal
from warmroute.tasks import keep_running, stop

log = logging.getLogger(__name__)

# Routing is better with the tokenizer and the replayed index, but does not wait long for them.
_SETTLE_SECONDS = 1.5
_FIRST_LOOK_SECONDS = 4.0


class Fleet:
    def __init__(
        self, settings: Settings, scheduler: Scheduler, session: aiohttp.ClientSession, redis: Redis
    ) -> None:
        key = reveal(settings.worker_api_key)
        self.workers: list[Worker] = []
        for number, url in enumerate(settings.workers):
            name = f"worker-{number}"
            client = WorkerClient(session, url, key)
            self.workers.append(Worker(name, client, scheduler.add_target(name)))
        self.readers = Readers(self.workers, settings.tokenizer)
        self._settings = settings
        self.scheduler = scheduler
        self._redis = redis
        self._sockets = EventSockets()
        self._monitors: list[asyncio.Task[None]] = []
        self._feeds: dict[Worker, list[asyncio.Task[None]]] = {}

    async def __aenter__(self) -> Self:
        monitors = [Monitor(w, self.scheduler, self._attach, self._settings) for w in self.workers]
        self._monitors = [keep_running(monitor.run, "watching a worker") for monitor in monitors]
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                for monitor in monitors:
                    await monitor.looked.wait()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await stop(self._monitors)
        await stop([task for feed in self._feeds.values() for task in feed])
        await self.readers.close()
        self._sockets.close()

    @property
    def ready(self) -> bool:
        return bool(usable(self.workers))

    def serving(self, model: str) -> list[Worker]:
        """Whatever their health, so that an outage is not mistaken for an unknown model."""
        return [w for w in self.workers if w.models and model in w.models.cards]

    def cards(self) -> dict[str, Body]:
        """Each served name once, with the longest context that a worker offers for it."""
        cards = [card for w in self.workers if w.models for card in w.models.cards.values()]
        merged: dict[str, Body] = {}
        for card in cards:
            known = merged.setdefault(card["id"], card)
            if (card.get("max_model_len") or 0) > (known.get("max_model_len") or 0):
                merged[card["id"]] = card
        return merged

    async def _attach(self, worker: Worker, engine: Engine) -> None:
        models, metrics, sources, fingerprint = engine
        await stop(self._feeds.pop(worker, []))
        self.scheduler.reset_target(
            worker.target,
            models.root,
            metrics.block_size,
            metrics.capacity_tokens,
            metrics.prefix_caching,
        )
        worker.follower, worker.renders_after = None, 0.0
        worker.reader = self.readers.get(models, fingerprint)
        # With several ranks, the worker itself chooses the cache that a request meets.
        if len(sources) == 1:
            await self._follow(worker, sources[0], metrics.started)
        else:
            log.warning(
                "%s has no single stream of KV events, so its cache is modelled; "
                "`warmroute doctor --worker %s` shows what to change",
                worker.name,
                worker.client.url,
            )
        await self.readers.loaded(worker.reader, _SETTLE_SECONDS)

    async def _follow(self, worker: Worker, source: EventSource, started: float | None) -> None:
        worker.follower = Follower(worker.target.cache, worker.target.host)
        record = WorkerRecord(self._redis, worker.client.url, started, worker.follower)
        await record.load()
        subscriber = Subscriber(worker.follower, self._sockets, source)
        self._feeds[worker] = [
            keep_running(subscriber.run, f"following the KV events of {worker.name}"),
            keep_running(record.keep, f"recording the index of {worker.name}"),
        ]
        with suppress(TimeoutError):
            await asyncio.wait_for(subscriber.caught_up.wait(), _SETTLE_SECONDS)
