"""Chooses a worker for a call, tries others if it fails, and releases each attempt once."""

import logging
import time
from random import Random

from aiohttp import web

from warmroute.fleet.worker import Health, Worker
from warmroute.proxy.budget import RetryBudget
from warmroute.proxy.call import Call
from warmroute.proxy.candidates import MAX_FAILURES, Candidates
from warmroute.proxy.errors import ApiError
from warmroute.proxy.finished import Finished, Observer
from warmroute.proxy.gate import NO_WORKER, Gate
from warmroute.proxy.relay import NoAnswer, Relay
from warmroute.proxy.stored import StoredResponses
from warmroute.proxy.tally import Tally
from warmroute.proxy.upstream import Upstream
from warmroute.scheduling.policies import lowest
from warmroute.scheduling.request import Job, Ticket
from warmroute.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, scheduler: Scheduler, gate: Gate, upstream: Upstream, tally: Tally) -> None:
        self.observers: list[Observer] = []
        self._scheduler = scheduler
        self._gate = gate
        self._upstream = upstream
        self._tally = tally
        self._rng = Random()
        self.stored = StoredResponses()
        self._budget = RetryBudget()

    async def send(self, call: Call, job: Job | None, candidates: Candidates) -> web.StreamResponse:
        """Without a job, the call goes to the worker with the fewest requests."""
        failure: NoAnswer | None = None
        self._budget.earn()
        while candidates.failures < MAX_FAILURES and (workers := candidates.open()):
            self._tally.retries += failure is not None
            ticket = None
            if job:
                worker, ticket = await self._gate.enter(job, candidates, workers, call.arrived)
            else:
                worker = workers[lowest([w.in_flight for w in workers], self._rng)]
            try:
                return await self._attempt(call, worker, ticket)
            except NoAnswer as error:
                log.debug("%s failed on %s", call.headers["x-request-id"], worker.name)
                failure = error
                worker.note_failure()
            # A refused connection did no harm, so any number of dead workers may be passed over.
            candidates.failures += (
                worker.health is not Health.DOWN or failure.response.status != 503
            )
            # A worker that is gone took its load along. One that refuses is a sign of overload.
            if not (failure.worker_lost or self._budget.spend(time.monotonic())):
                break
            # The worker may just have closed an idle connection, so the last one gets another go.
            if len(workers) > 1 or candidates.failures > 1 or not failure.worker_lost:
                candidates.tried.add(worker)
        if failure is None:
            raise ApiError(503, NO_WORKER)
        return failure.response

    async def _attempt(
        self, call: Call, worker: Worker, ticket: Ticket | None
    ) -> web.StreamResponse:
        def first_token() -> None:
            if ticket and ticket.job.streamed:
                self._scheduler.first_token(ticket, time.monotonic())

        relay = Relay(call, worker, first_token)
        if call.stores:
            # At once, since a client may cancel or follow up while the response still streams.
            relay.answer.on_id = lambda made: self.stored.store(made, worker, call)
        try:
            if ticket:
                relay.headers["x-warmroute-prompt-tokens"] = str(ticket.job.prompt.token_count)
                relay.headers["x-warmroute-predicted-cached-tokens"] = str(ticket.cached_tokens)
                if call.on_placed:
                    call.on_placed(worker, ticket)
            return await relay.run(self._upstream, call.body_for(worker, ticket))
        finally:
            answer, status = relay.answer, relay.status
            if status == 200:
                worker.failures = 0
            if ticket:
                now = time.monotonic()
                self._scheduler.release(ticket, status == 200, answer.usage, now)
                finished = Finished(call, worker, ticket, status, answer.usage, now)
                for observer in self.observers:
                    observer(finished)
            self._tally.record(worker.name, call.route, status, ticket, answer.usage)
