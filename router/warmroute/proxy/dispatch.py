"""Chooses a worker for a call, tries others if it fails, and releases each attempt once."""

import logging
import time
from collections.abc import Sequence
from random import Random

import aiohttp
import msgspec
from aiohttp import web

from warmroute.api import Api, Body
from warmroute.fleet.worker import Health, Worker, usable
from warmroute.proxy.budget import RetryBudget
from warmroute.proxy.call import Call
from warmroute.proxy.errors import ApiError
from warmroute.proxy.finished import Finished, Observer
from warmroute.proxy.gate import NO_WORKER, Gate
from warmroute.proxy.relay import NoAnswer, Relay
from warmroute.proxy.stored import StoredResponses
from warmroute.proxy.tally import Tally
from warmroute.scheduling.policies import lowest
from warmroute.scheduling.request import Job, Ticket
from warmroute.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

# A request that crashes engines must not be offered to the whole fleet.
_MAX_FAILURES = 3


class Dispatcher:
    def __init__(
        self, scheduler: Scheduler, gate: Gate, session: aiohttp.ClientSession, tally: Tally
    ) -> None:
        self.observers: list[Observer] = []
        self._scheduler = scheduler
        self._gate = gate
        self._session = session
        self._tally = tally
        self._rng = Random()
        self.stored = StoredResponses()
        self._budget = RetryBudget()

    def holder(self, call: Call, response_id: str, workers: Sequence[Worker]) -> Worker:
        worker_id = self.stored.worker_id(response_id, call.tenant)
        for worker in workers:
            if worker.id == worker_id:
                return worker
        raise ApiError(404, f"Response with id '{response_id[:200]}' not found.", "response_id")

    def narrow(self, call: Call, body: Body, workers: Sequence[Worker]) -> Sequence[Worker]:
        """A follow-up to a stored response can go only to the worker that holds it."""
        if call.api is Api.RESPONSES and call.tenant and "request_id" in body:
            # vLLM takes this as the response's id, so it could overwrite another tenant's.
            call.fields["request_id"] = msgspec.UNSET
        previous = body.get("previous_response_id")
        # Without tenants there is nothing to guard, and a worker may know an id that we do not.
        if not previous or not (call.tenant or self.stored.worker_id(previous, None)):
            return workers
        return [self.holder(call, previous, workers)]

    async def send(
        self, call: Call, job: Job | None, workers: Sequence[Worker]
    ) -> web.StreamResponse:
        """Without a job, the call goes to the worker with the fewest requests."""
        untried = list(workers)
        failure: NoAnswer | None = None
        failures = 0
        self._budget.earn()
        while failures < _MAX_FAILURES and (candidates := usable(untried)):
            self._tally.retries += failure is not None
            # Broken workers look idle, so after a failure those that answer come first.
            open_to = _most_reliable(candidates, failures) if failures else untried
            ticket = await self._gate.enter(job, open_to, call.arrived) if job else None
            if ticket:
                worker = next(worker for worker in open_to if worker.target is ticket.target)
            else:
                open_to = usable(open_to)
                worker = open_to[lowest([w.in_flight for w in open_to], self._rng)]
            try:
                return await self._attempt(call, worker, ticket)
            except NoAnswer as error:
                log.debug("%s failed on %s", call.headers["x-request-id"], worker.name)
                failure = error
                worker.note_failure()
            # A refused connection did no harm, so any number of dead workers may be passed over.
            failures += worker.health is not Health.DOWN or failure.response.status != 503
            # A worker that is gone took its load along. One that refuses is a sign of overload.
            if not (failure.worker_lost or self._budget.spend(time.monotonic())):
                break
            # The worker may just have closed an idle connection, so the last one gets another go.
            if (
                len(candidates) > 1
                or failures > 1
                or not failure.worker_lost
                or worker.health is Health.DOWN
            ):
                untried.remove(worker)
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
        if call.api is Api.RESPONSES:
            # At once, since a client may cancel or follow up while the response still streams.
            relay.answer.on_id = lambda made: self.stored.store(made, worker.id, call.tenant)
        try:
            if ticket:
                relay.headers["x-warmroute-prompt-tokens"] = str(ticket.job.prompt.token_count)
                relay.headers["x-warmroute-predicted-cached-tokens"] = str(ticket.cached_tokens)
                if call.on_placed:
                    call.on_placed(worker, ticket)
            return await relay.run(self._session, call.body_for(worker, ticket))
        finally:
            answer = relay.answer
            if relay.status == 200:
                worker.failures = 0
            if ticket:
                now = time.monotonic()
                self._scheduler.release(ticket, relay.status == 200, answer.usage, now)
                finished = Finished(call, worker, ticket, relay.status, answer.usage, now)
                for observer in self.observers:
                    observer(finished)
            self._tally.record(worker.name, call.route, relay.status, ticket, answer.usage)


def _most_reliable(workers: list[Worker], failures: int) -> list[Worker]:
    clean = [worker for worker in workers if not worker.failures] or workers
    if failures < _MAX_FAILURES - 1:
        return clean
    return [worker for worker in clean if worker.progress] or clean
