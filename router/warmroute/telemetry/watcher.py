"""Follows each request on the main port from start to end, for metrics, logs and traces."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from warmroute.proxy.finished import Finished
from warmroute.proxy.front import PROBES, TENANT
from warmroute.telemetry import names
from warmroute.telemetry.logs import request_ids
from warmroute.telemetry.series import Counter, Family, Histogram
from warmroute.telemetry.visit import VISIT, Visit

if TYPE_CHECKING:
    from warmroute.telemetry.traces import Traces

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499
_WAITS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_DURATIONS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_STEPS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class Watcher:
    def __init__(self) -> None:
        self.traces: Traces | None = None
        model = [names.MODEL]
        self._first_token = Histogram(
            names.TIME_TO_FIRST_TOKEN, "From arrival to a stream's first token", model, _WAITS
        )
        self._per_token = Histogram(
            names.TIME_PER_OUTPUT_TOKEN, "A stream's mean time between tokens", model, _STEPS
        )
        self._hold = Histogram(
            "warmroute_hold", "From a read request to its first worker", model, _WAITS
        )
        self._duration = Histogram(
            names.REQUEST_DURATION,
            "From arrival to the end of the answer",
            [names.ROUTE, names.MODEL, names.STATUS],
            _DURATIONS,
        )
        self._requests = Counter(
            "warmroute_tenant_requests", "Requests, refused ones included", ["tenant", "status"]
        )
        self._tokens = Counter(
            "warmroute_tenant_tokens", "Tokens that workers reported", ["tenant", "kind"]
        )

    def read(self) -> list[Family]:
        histograms = (self._first_token, self._per_token, self._hold, self._duration)
        return [metric.read() for metric in (*histograms, self._requests, self._tokens)]

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        visit = Visit(request)
        if visit.route in PROBES:
            return await handler(request)
        request[VISIT] = visit
        request_ids.set(visit.ids)
        if self.traces:
            self.traces.begin(visit, request)
        status, worker = 500, None
        try:
            response = await handler(request)
            status, worker = response.status, response.headers.get("x-warmroute-worker")
            # A stream that broke or was abandoned has said 200 all the same.
            if status == 200 and visit.attempts:
                status = visit.status
            return response
        except asyncio.CancelledError:
            # Clients hang up on the last event, without waiting for the stream to close.
            status = 200 if visit.status == 200 else _CLIENT_LEFT
            raise
        except web.HTTPException as error:
            status = error.status
            raise
        finally:
            self._end(visit, request, status, worker)
            # aiohttp logs an unexpected error after this, and that line needs the ids most.
            if status == 500:
                request_ids.set(visit.ids().copy)
            visit.request = None

    def attempted(self, finished: Finished) -> None:
        call, ticket, usage = finished.call, finished.ticket, finished.usage
        if (visit := call.request.get(VISIT)) is None:
            return
        models = finished.worker.models
        visit.model = ticket.job.adapter or (models.default if models else "")
        model = (visit.model,)
        held = ticket.prefill.sent - (visit.ended or call.arrived)
        if not visit.attempts:
            self._hold.add(model, held)
        if ticket.job.streamed and (first := ticket.first_token_at) is not None:
            self._first_token.add(model, first - visit.started)
            if finished.status == 200 and usage and usage.output_tokens > 1:
                self._per_token.add(model, (finished.ended - first) / (usage.output_tokens - 1))
        if usage and (tenant := call.tenant):
            self._tokens.add((tenant.name, "prompt"), usage.prompt_tokens)
            self._tokens.add((tenant.name, "cached"), usage.cached_tokens or 0)
            self._tokens.add((tenant.name, "output"), usage.output_tokens)
        visit.attempts += 1
        visit.status, visit.ended = finished.status, finished.ended
        if self.traces:
            self.traces.attempted(visit, finished, held)

    def _end(self, visit: Visit, request: web.Request, status: int, worker: str | None) -> None:
        seconds = time.monotonic() - visit.started
        self._duration.add((visit.route, visit.model, status), seconds)
        if tenant := request.get(TENANT):
            self._requests.add((tenant.name, status))
        if self.traces:
            self.traces.end(visit, request, status, worker)
        if log.isEnabledFor(logging.DEBUG):
            known = {"worker": worker, "model": visit.model, "tenant": tenant and tenant.name}
            fields = {"status": status, "seconds": round(seconds, 4)}
            extra = {"fields": fields | {name: value for name, value in known.items() if value}}
            log.debug("%s %s", request.method, visit.route, extra=extra)
