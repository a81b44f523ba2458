"""Watches one worker: health, restarts, and an engine that answers probes but takes no steps."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from warmroute.api import Body
from warmroute.fleet.client import WorkerError
from warmroute.fleet.facts import Metrics, Models
from warmroute.fleet.worker import Health, Worker
from warmroute.index.sockets import EventSource
from warmroute.index.urls import cancelled
from warmroute.scheduling.scheduler import Scheduler
from warmroute.settings import Settings

log = logging.getLogger(__name__)

# /metrics is 80 KB that the worker has to format, so it is read on every third check, and on
# every twelfth while the worker does nothing.
_CHECKS_PER_SURVEY = 3
_MOST_SKIPPED = 3
_DISTRUST = 0.35


class Engine(NamedTuple):
    models: Models
    metrics: Metrics
    sources: dict[int, EventSource]
    fingerprint: Body | None


Attach = Callable[[Worker, Engine], Awaitable[None]]


class Monitor:
    """`attach` is called for each new engine found at the worker's address."""

    def __init__(
        self, worker: Worker, scheduler: Scheduler, attach: Attach, settings: Settings
    ) -> None:
        self.looked = asyncio.Event()
        self._worker = worker
        self._scheduler = scheduler
        self._attach = attach
        self._interval = settings.health_interval
        self._stall_timeout = settings.stall_timeout
        self._engine: tuple[str, float | None] | None = None
        self._described = False
        self._stalled = False
        self._distrusted = False
        self._surveyed: tuple[int, float, int] | None = None
        self._skipped = 0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_health())
            tasks.create_task(self._watch_progress())

    async def _watch_health(self) -> None:
        worker = self._worker
        # Workers that were found together are not all checked at the same moment ever after.
        checks, failures, pause = random.randrange(_CHECKS_PER_SURVEY), 0, random.random()
        while not cancelled():
            try:
                await worker.client.check_health()
                if worker.health is not Health.UP or checks % _CHECKS_PER_SURVEY == 0:
                    await self._survey()
                failures = 0
                if worker.failing and not self._stalled:
                    worker.set_health(Health.SUSPECT, "its requests fail")
                elif not self._stalled:
                    worker.set_health(Health.UP)
            except WorkerError as error:
                failures += 1
                self._failed(error, failures)
            self.looked.set()
            checks += 1
            await asyncio.sleep(pause * self._interval)
            pause = 1

    def _failed(self, error: WorkerError, failures: int) -> None:
        worker = self._worker
        if error.refused and worker.metrics.started is None:
            # With no start time to compare, a closed port is the only sign of a restart.
            self._engine = None
        if not error.timed_out or worker.health is Health.DOWN:
            worker.set_health(Health.DOWN, str(error))
        elif failures > 1:
            worker.set_health(Health.SUSPECT, str(error))

    async def _survey(self) -> None:
        worker = self._worker
        models, metrics = await worker.client.models(), worker.metrics
        if self._may_skip(models):
            worker.models, self._skipped = models, self._skipped + 1
            return
        self._surveyed, self._skipped = self._progress(), 0
        # A worker can serve without the remaining routes, so their failure is only a delay.
        with suppress(WorkerError):
            metrics = await worker.client.metrics()
        is_new = (models.root, metrics.started) != self._engine
        if is_new or not self._described:
            engine, self._described = Engine(models, metrics, {}, None), False
            with suppress(WorkerError):
                engine = engine._replace(
                    sources=await worker.client.event_sources(),
                    fingerprint=await worker.client.fingerprint(),
                )
                self._described = True
            if is_new or self._described:
                await self._attach(worker, engine)
                self._engine = models.root, metrics.started
                self._stalled, worker.failures = False, 0
        worker.models, worker.metrics = models, metrics
        self._scheduler.set_tiers(worker.target, metrics.tiers)
        self._scheduler.observe_loads(
            worker.target, metrics.pool_read_tokens, metrics.pool_read_seconds
        )
        distrusted = worker.target.rates.loads.trust < _DISTRUST
        if distrusted and not self._distrusted:
            log.warning(
                "%s finds little in the pool of what was stored there. Do all workers share one "
                "store, model and PYTHONHASHSEED, and is the store large enough?",
                worker.name,
            )
        self._distrusted = distrusted

    def _may_skip(self, models: Models) -> bool:
        worker = self._worker
        return (
            self._described
            and self._skipped < _MOST_SKIPPED
            and self._engine == (models.root, worker.metrics.started)
            and worker.health is Health.UP
            and not worker.busy
            and self._progress() == self._surveyed
        )

    def _progress(self) -> tuple[int, float, int]:
        worker = self._worker
        batches = worker.follower.counts["batches"] if worker.follower else 0
        return worker.progress, worker.metrics.progress, batches

    async def _watch_progress(self) -> None:
        """Half the stall timeout of silence earns a probe, which has the other half to answer."""
        worker, half = self._worker, self._stall_timeout / 2
        step = min(self._interval, half / 4)
        seen, silent = self._progress(), 0.0
        while True:
            await asyncio.sleep(step)
            if self._progress() != seen:
                seen, silent = self._progress(), 0.0
            elif worker.in_flight:
                # Summed over requests, since clients may give up sooner than we do.
                silent += step
            if worker.models and (silent >= half or self._stalled or worker.failing):
                await self._probe(worker.models.default, half)
                silent = 0.0

    async def _probe(self, model: str, timeout: float) -> None:
        worker, seen = self._worker, self._progress()
        # Without events a long prefill is silent too, and the probe queues behind it.
        timeout += 2 * worker.target.load.queue.backlog(time.monotonic() - timeout)
        try:
            await worker.client.check_generation(model, timeout)
        except WorkerError as error:
            if error.timed_out and self._progress() == seen:
                self._stalled = True
                worker.set_health(Health.DOWN, "it has requests but generates nothing")
                worker.abort_exchanges()
        else:
            self._stalled, worker.failures = False, 0
