"""All workers, and the background tasks that keep their health and their index current."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Self

import aiohttp
from redis.asyncio import Redis

from warmroute.api import Body
from warmroute.fleet.client import WorkerClient
from warmroute.fleet.monitor import Engine, Monitor
from warmroute.fleet.readers import Readers
from warmroute.fleet.roster import Server
from warmroute.fleet.worker import Worker, usable
from warmroute.index.follower import Follower
from warmroute.index.record import WorkerRecord
from warmroute.index.sockets import EventSockets, EventSource
from warmroute.index.subscriber import Subscriber
from warmroute.scheduling.scheduler import TICK_SECONDS, Scheduler
from warmroute.scheduling.target import Target
from warmroute.settings import Settings, reveal
from warmroute.tasks import keep_running, stop

log = logging.getLogger(__name__)

# Routing is better with the tokenizer and the replayed index, but does not wait long for them.
_SETTLE_SECONDS = 1.5
_FIRST_LOOK_SECONDS = 4.0
_POLL_SECONDS = 0.1
# Time for a replacement to be scheduled and to load its model.
_REPLACEMENT_SECONDS = 1800.0


class Fleet:
    def __init__(
        self, settings: Settings, scheduler: Scheduler, session: aiohttp.ClientSession, redis: Redis
    ) -> None:
        # Others hold this list, so it is only ever changed in place.
        self.workers: list[Worker] = []
        self.by_id: dict[str, Worker] = {}
        self.by_target: dict[Target, Worker] = {}
        self.scheduler = scheduler
        self.readers = Readers(self.workers, settings.tokenizer)
        # Some source of `discover` has yet to answer.
        self.searching = False
        self.stopping = False
        self._settings = settings
        self._session = session
        self._redis = redis
        self._sockets = EventSockets()
        self._servers: dict[Worker, Server] = {}
        self._monitors: dict[Worker, tuple[Monitor, asyncio.Task[None]]] = {}
        self._feeds: dict[Worker, tuple[Subscriber, list[asyncio.Task[None]]]] = {}
        self._leaving: dict[Worker, asyncio.Task[None]] = {}
        # When a discovered worker of each model last left.
        self._departures: dict[str, float] = {}
        self._started = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await stop([*self._leaving.values(), *(task for _, task in self._monitors.values())])
        await stop([task for _, feed in self._feeds.values() for task in feed])
        await self.readers.close()
        self._sockets.close()

    async def first_look(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                while not self._looked():
                    await asyncio.sleep(_POLL_SECONDS / 10)

    def why_unready(self) -> str | None:
        if self.stopping:
            return "stopping"
        if self.searching and not self._started:
            return "still looking for workers"
        # Where workers come and go, having none is no fault of this router's. But a new router
        # that reaches none of those in rotation must not replace one that does.
        excused = self._settings.discover and (
            self._started or all(worker.draining for worker in self.workers)
        )
        if not (excused or usable(self.workers)):
            return "no worker is up"
        # Only at the start: a worker that joins later must not take the router out of service.
        self._started = self._started or (
            self._looked() and all(feed.caught_up.is_set() for feed, _ in self._feeds.values())
        )
        return None if self._started else "still loading the index"

    def expects(self, model: str) -> bool:
        """Whether a model that has no worker is likely between two, and so is not unknown."""
        left = self._departures.get(model)
        return left is not None and time.monotonic() - left < _REPLACEMENT_SECONDS

    def leaving(self, worker: Worker) -> bool:
        return worker in self._leaving

    def server_of(self, worker: Worker) -> Server:
        return self._servers[worker]

    def match(self, servers: Sequence[Server]) -> None:
        """Makes these the fleet. The requests of any others run to their end first."""
        present: defaultdict[tuple[str, str], list[Worker]] = defaultdict(list)
        for worker, server in self._servers.items():
            present[server.url, server.instance].append(worker)
        for server in servers:
            if here := present.pop((server.url, server.instance), None):
                self._keep(here, server)
            else:
                self._add(server, None)
        names = {server.name for server in servers}
        for worker in [worker for gone in present.values() for worker in gone]:
            if not self.leaving(worker):
                log.info("%s leaves once its %d requests have ended", worker.name, worker.in_flight)
            self._retire(worker)
            # A StatefulSet's new pod has the name of the old one, and metrics need two.
            if (server := self._servers[worker]).name in names:
                self._assign(worker, server._replace(name=f"{server.name}-{worker.id[:6]}"))

    def cards(self) -> dict[str, Body]:
        """Each served name once, with the longest context that a worker offers for it."""
        cards = [card for w in self.workers if w.models for card in w.models.cards.values()]
        merged: dict[str, Body] = {}
        for card in cards:
            known = merged.setdefault(card["id"], card)
            if (card.get("max_model_len") or 0) > (known.get("max_model_len") or 0):
                merged[card["id"]] = card
        return merged

    def _looked(self) -> bool:
        return all(monitor.looked.is_set() for monitor, _ in self._monitors.values())

    def _add(self, server: Server, rank: int | None) -> None:
        client = WorkerClient(
            self._session, server.url, reveal(self._settings.worker_api_key), rank
        )
        target = self.scheduler.add_target(server.name)
        self.workers.append(worker := Worker(server.name, client, target, server.instance))
        self.by_id[worker.id] = self.by_target[target] = worker
        self._assign(worker, server)
        monitor = Monitor(worker, self.scheduler, self._attach, self._settings)
        self._monitors[worker] = monitor, keep_running(monitor.run, f"watching {worker.name}")

    def _keep(self, workers: list[Worker], server: Server) -> None:
        if all(map(self.leaving, workers)):
            # A server that was split into ranks does not come back whole.
            for worker in [worker for worker in workers if worker.rank is not None] or workers:
                self._leaving.pop(worker).cancel()
        elif all(self._servers[worker] == server for worker in workers):
            return
        if server.ready != self._servers[workers[0]].ready:
            log.info("%s is %s", server.name, "ready again" if server.ready else "not ready")
        for worker in workers:
            self._assign(worker, server)

    def _assign(self, worker: Worker, server: Server) -> None:
        self._servers[worker] = server
        name = server.name if worker.rank is None else f"{server.name}.{worker.rank}"
        worker.name = worker.target.name = name
        worker.draining = worker in self._leaving or server.closes(worker.rank)

    def _retire(self, worker: Worker) -> None:
        async def leave() -> None:
            # The first wait also lets held requests be told that this worker is closed.
            await asyncio.sleep(_POLL_SECONDS + TICK_SECONDS)
            while worker.busy:
                await asyncio.sleep(_POLL_SECONDS)
            self.workers.remove(worker)
            del self._leaving[worker], self._servers[worker], self.by_target[worker.target]
            self.by_id = {staying.id: staying for staying in self.workers}
            if worker.models and self._settings.discover:
                self._departures |= dict.fromkeys(worker.models.cards, time.monotonic())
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
        server = self._servers[worker]
        wanted: set[int | None] = set(ranks) if len(ranks) > 1 else {None}
        have = {w.rank for w in self.workers if self._servers[w] == server and not self.leaving(w)}
        if worker not in self._leaving:
            for rank in sorted(wanted - have, key=lambda rank: rank or 0):
                self._add(server, rank)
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
