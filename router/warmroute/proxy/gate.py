"""Where a request waits while the scheduler holds it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import Health, Worker
from warmroute.proxy.candidates import Candidates
from warmroute.proxy.errors import ApiError
from warmroute.scheduling.request import Job, Request, Ticket
from warmroute.scheduling.scheduler import TICK_SECONDS, QueueFull

NO_WORKER = "no worker for this request is up"


@dataclass(slots=True)
class _Waiter:
    candidates: Candidates
    done: asyncio.Event


class Gate:
    def __init__(self, fleet: Fleet) -> None:
        self._scheduler = fleet.scheduler
        self._fleet = fleet
        self._states: list[tuple[Worker, Health, bool]] = []
        self._waiters: dict[Request, _Waiter] = {}
        self._tick: asyncio.TimerHandle | None = None

    async def enter(
        self, job: Job, candidates: Candidates, workers: Sequence[Worker], arrived: float
    ) -> tuple[Worker, Ticket]:
        """A ticket for one of the candidates, of which `workers` are open now."""
        targets = [worker.target for worker in workers]
        try:
            request = self._scheduler.submit(job, targets, time.monotonic(), arrived)
        except QueueFull:
            raise ApiError(
                429, "the workers are saturated and the queue is full (max_queue)"
            ) from None
        if request.ticket is None:
            await self._wait(request, candidates)
        if request.ticket is None:
            raise ApiError(503, NO_WORKER)
        return self._fleet.by_target[request.ticket.target], request.ticket

    async def _wait(self, request: Request, candidates: Candidates) -> None:
        if not self._waiters:
            self._states = []
        self._waiters[request] = waiter = _Waiter(candidates, asyncio.Event())
        self._tick = self._tick or asyncio.get_running_loop().call_later(TICK_SECONDS, self._admit)
        try:
            await waiter.done.wait()
        except asyncio.CancelledError:
            if self._waiters.pop(request, None):
                self._scheduler.withdraw(request)
            elif request.ticket:
                self._scheduler.release(request.ticket, False, None, time.monotonic())
            raise

    def _admit(self) -> None:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        self._tick = loop.call_later(TICK_SECONDS, self._admit) if self._waiters else None
        if (
            states := [(w, w.health, w.draining or w.easing_in) for w in self._fleet.workers]
        ) != self._states:
            self._states = states
            self._retarget(now)
        for request in self._scheduler.admit(now):
            self._waiters.pop(request).done.set()

    def _retarget(self, now: float) -> None:
        for request, waiter in list(self._waiters.items()):
            targets = [worker.target for worker in waiter.candidates.open()]
            if not targets:
                self._scheduler.withdraw(request)
                self._waiters.pop(request).done.set()
            elif tuple(targets) != request.targets:
                self._scheduler.retarget(request, targets, now)
