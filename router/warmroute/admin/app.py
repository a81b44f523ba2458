"""The admin port's routes."""

import asyncio
from collections.abc import Callable

import msgspec
from aiohttp import web

from warmroute.admin import dashboard
from warmroute.admin.guard import guard
from warmroute.admin.insights import InsightsApi
from warmroute.admin.state import describe_worker
from warmroute.api import Body
from warmroute.control import Control
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import Worker
from warmroute.insights.recorder import Recorder
from warmroute.proxy.tally import Tally
from warmroute.settings import worker_url
from warmroute.telemetry.prometheus import scrape_response
from warmroute.telemetry.series import Family

_DRAIN_POLL_SECONDS = 0.05


class _NewWorker(msgspec.Struct, forbid_unknown_fields=True):
    url: str


class Admin:
    def __init__(
        self,
        fleet: Fleet,
        control: Control,
        tally: Tally,
        recorder: Recorder | None,
        read_metrics: Callable[[], list[Family]],
        token: str | None,
    ) -> None:
        self._token = token
        self._fleet = fleet
        self._tally = tally
        self._control = control
        self._read_metrics = read_metrics
        self._insights = InsightsApi(recorder)

    def app(self) -> web.Application:
        app = web.Application(middlewares=[guard(self._token, dashboard.FILES)])
        app.add_routes(
            [
                *dashboard.routes(),
                *self._insights.routes(),
                web.get("/metrics", self._scrape),
                web.get("/api/workers", self._workers),
                web.post("/api/workers", self._add),
                web.delete("/api/workers/{name}", self._remove),
                web.post("/api/workers/{name}/{action:drain|resume}", self._drain),
                web.get("/api/tokenizers", self._tokenizers),
            ]
        )
        return app

    async def _scrape(self, _: web.Request) -> web.Response:
        return await scrape_response(self._read_metrics())

    async def _workers(self, _: web.Request) -> web.Response:
        return web.json_response(
            {
                "workers": [self._describe(worker) for worker in self._fleet.workers],
                "held_requests": self._fleet.scheduler.held,
                "discovery": self._control.scouts.describe(),
            }
        )

    def _describe(self, worker: Worker) -> Body:
        state = describe_worker(worker, self._tally)
        if not self._fleet.server_of(worker).ready:
            state["problem"] = state["problem"] or "its pod is not ready"
        return state

    async def _add(self, request: web.Request) -> web.Response:
        try:
            url = worker_url(msgspec.json.decode(await request.read(), type=_NewWorker).url)
        except (msgspec.DecodeError, ValueError) as error:
            return web.json_response({"error": f'send {{"url": "..."}}: {error}'}, status=400)
        self._control.add(url)
        fleet = self._fleet
        worker = next(w for w in fleet.workers if w.client.url == url and not fleet.leaving(w))
        return web.json_response(describe_worker(worker, self._tally))

    async def _remove(self, request: web.Request) -> web.Response:
        fleet, named = self._fleet, self._named(request)[0]
        ranks = [w for w in fleet.workers if fleet.server_of(w) == fleet.server_of(named)]
        # An order for its address could hit a pod that has taken its place.
        if not all(map(fleet.leaving, ranks)):
            self._control.remove(named.client.url)
        while "wait" in request.query and any(map(fleet.leaving, ranks)):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        return web.json_response(describe_worker(named, self._tally))

    async def _drain(self, request: web.Request) -> web.Response:
        workers = self._named(request)
        if all(map(self._fleet.leaving, workers)):
            return web.json_response({"error": "it is being removed; add it again"}, status=409)
        self._control.drain(workers, request.match_info["action"] == "drain")
        while "wait" in request.query and any(w.draining and w.busy for w in workers):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        return web.json_response(describe_worker(workers[0], self._tally))

    def _named(self, request: web.Request) -> list[Worker]:
        """A server's name stands for all its data-parallel ranks."""
        fleet, name = self._fleet, request.match_info["name"]
        if workers := [w for w in fleet.workers if name in (w.id, w.name, fleet.server_of(w).name)]:
            return workers
        problem = msgspec.json.encode({"error": f"no worker is named {name}"}).decode()
        raise web.HTTPNotFound(text=problem, content_type="application/json")

    async def _tokenizers(self, _: web.Request) -> web.Response:
        tokenizers = [
            {"model": model, "status": reader.status, "counts": reader.counts}
            for model, reader in self._fleet.readers.all().items()
        ]
        return web.json_response({"tokenizers": tokenizers})
