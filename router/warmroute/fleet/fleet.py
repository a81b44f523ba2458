"""All workers, and the background tasks that keep their health and their index current."""

import asyncio
import logging
from contextlib import suppress
from itertools import count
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
from warmroute.scheduling.scheduler import TICK_SECONDS, Scheduler
from warmroute.settings import Settings, reveal
from warmroute.tasks import keep_running, stop

log = logging.getLogger(__name__)

# Routing is better with the tokenizer and the replayed index, but does not wait long for them.
_SETTLE_SECONDS = 1.5
_FIRST_LOOK_SECONDS = 4.0
_POLL_SECONDS = 0.1


class Fleet:
    def __init__(
        self, settings: Settings, scheduler: Scheduler, session: aiohttp.ClientSession, redis: Redis
    ) -> None:
        # Others hold this list, so it is only ever changed in place.
        self.workers: list[Worker] = []
        self.scheduler = scheduler
        self.readers = Readers(self.workers, settings.tokenizer)
        self._settings = settings
        self._session = session
        self._redis = redis
        self._sockets = EventSockets()
        self._numbers = count()
        self._monitors: dict[Worker, tuple[Monitor, asyncio.Task[None]]] = {}
        self._feeds: dict[Worker, tuple[Subscriber, list[asyncio.Task[None]]]] = {}
        self._leaving: dict[Worker, asyncio.Task[None]] = {}
        self._drained: dict[str, set[int | None]] = {}
        self._indexed = False

    async def __aenter__(self) -> Self:
        for url in self._settings.workers:
            self.add(url)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                while not all(monitor.looked.is_set() for monitor, _ in self._monitors.values()):
                    await asyncio.sleep(_POLL_SECONDS / 10)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await stop([*self._leaving.values(), *(task for _, task in self._monitors.values())])
        await stop([task for _, feed in self._feeds.values() for task in feed])
        await self.readers.close()
        self._sockets.close()

    def why_unready(self) -> str | None:
        if not self._indexed:
            # Only at the start: a worker that joins later must not take the router out of service.
            self._indexed = all(m.looked.is_set() for m, _ in self._monitors.values()) and all(
                subscriber.caught_up.is_set() for subscriber, _ in self._feeds.values()
            )
        if not usable(self.workers):
            return "no worker is up"
        return None if self._indexed else "still loading the index"

    def urls(self) -> set[str]:
        return {worker.client.url for worker in self.workers if worker not in self._leaving}

    def leaving(self, worker: Worker) -> bool:
        return worker in self._leaving

    def add(self, url: str) -> None:
        """Does nothing for an address that is here already, except call off its removal."""
        if url in self.urls():
            return
        here = [worker for worker in self.workers if worker.client.url == url]
        # A server that was split into ranks does not come back whole.
        for worker in [worker for worker in here if worker.rank is not None] or here:
            self._leaving.pop(worker).cancel()
            worker.draining = False
        if not here:
            self._add(f"worker-{next(self._numbers)}", url, None)

    def remove(self, url: str) -> None:
        """Its requests run to their end first."""
        for worker in self.workers:
            if worker.client.url == url:
                self._retire(worker)

    def drained_ranks(self, url: str) -> set[int | None]:
        return self._drained.get(url, set())

    def drain(self, url: str, ranks: set[int | None]) -> None:
        """Exactly these ranks are out of rotation, also those found later. None stands for all."""
        self._drained[url] = ranks
        for worker in self.workers:
            if worker.client.url == url and worker not in self._leaving:
                worker.draining = not ranks.isdisjoint((None, worker.rank))

    def cards(self) -> dict[str, Body]:
        """Each served name once, with the longest context that a worker offers for it."""
        cards = [card for w in self.workers if w.models for card in w.models.cards.values()]
        merged: dict[str, Body] = {}
        for card in cards:
            known = merged.setdefault(card["id"], card)
            if (card.get("max_model_len") or 0) > (known.get("max_model_len") or 0):
                merged[card["id"]] = card
        return merged

    def _add(self, name: str, url: str, rank: int | None) -> None:
        client = WorkerClient(self._session, url, reveal(self._settings.worker_api_key), rank)
        self.workers.append(worker := Worker(name, client, self.scheduler.add_target(name)))
        worker.draining = not self.drained_ranks(url).isdisjoint((None, rank))
        monitor = Monitor(worker, self.scheduler, self._attach, self._settings)
        self._monitors[worker] = monitor, keep_running(monitor.run, f"watching {name}")

    def _retire(self, worker: Worker) -> None:
        async def leave() -> None:
            # The first wait also lets held requests be told that this worker is closed.
            await asyncio.sleep(_POLL_SECONDS + TICK_SECONDS)
            while worker.busy:
                await asyncio.sleep(_POLL_SECONDS)
            self.workers.remove(worker)
            del self._leaving[worker]
            await stop([self._monitors.pop(worker)[1]])
            await self._unfollow(worker)
            self.scheduler.remove_target(worker.target)
            log.info("%s (%s) is removed", worker.name, worker.client.url)

        worker.draining = True
        if worker not in self._leaving:
            self._leaving[worker] = asyncio.create_task(leave())

    async def _attach(self, worker: Worker, engine: Engine) -> None:
        models, metrics, sources, fingerprint = engine
        await self._unfollow(worker)
        ranks = set(sources) or set(metrics.ranks)
        if ranks and self._split(worker, ranks):
            return
        self.scheduler.reset_target(
            worker.target,
            models.root,
            metrics.block_size,
            metrics.capacity_tokens,
            metrics.prefix_caching,
        )
        worker.follower, worker.renders_after = None, 0.0
        worker.reader = self.readers.get(models, fingerprint)
        if source := sources.get(min(ranks, default=0) if worker.rank is None else worker.rank):
            await self._follow(worker, source, metrics.started)
        else:
            log.warning(
                "%s sends no KV events, so its cache is modelled; "
                "`warmroute doctor --worker %s` shows what to change",
                worker.name,
                worker.client.url,
            )
        await self.readers.loaded(worker.reader, _SETTLE_SECONDS)

    def _split(self, worker: Worker, ranks: set[int]) -> bool:
        """Gives each data-parallel rank, which has a cache of its own, a worker of its own.

        Returns whether that leaves this one without a part.
        """
        url, name = worker.client.url, worker.name.partition(".")[0]
        wanted: set[int | None] = set(ranks) if len(ranks) > 1 else {None}
        have = {w.rank for w in self.workers if w.client.url == url and w not in self._leaving}
        if worker not in self._leaving:
            for rank in sorted(wanted - have, key=lambda rank: rank or 0):
                self._add(name if rank is None else f"{name}.{rank}", url, rank)
        if worker.rank not in wanted:
            self._retire(worker)
        return worker.rank not in wanted

    async def _follow(self, worker: Worker, source: EventSource, started: float | None) -> None:
        worker.follower = Follower(worker.target.cache, worker.target.host)
        record = WorkerRecord(self._redis, worker.id, started, worker.follower)
        await record.load()
        subscriber = Subscriber(worker.follower, self._sockets, source)
        self._feeds[worker] = (
            subscriber,
            [
                keep_running(subscriber.run, f"following the KV events of {worker.name}"),
                keep_running(record.keep, f"recording the index of {worker.name}"),
            ],
        )
        with suppress(TimeoutError):
            await asyncio.wait_for(subscriber.caught_up.wait(), _SETTLE_SECONDS)

    async def _unfollow(self, worker: Worker) -> None:
        if feed := self._feeds.pop(worker, None):
            await stop(feed[1])
