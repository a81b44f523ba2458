"""The admin port's routes."""

import asyncio
import logging

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from warmroute.admin import dashboard
from warmroute.admin.guard import guard
from warmroute.admin.insights import InsightsApi
from warmroute.admin.metrics import Metrics
from warmroute.admin.state import describe_worker
from warmroute.fleet.fleet import Fleet
from warmroute.insights.recorder import Recorder
from warmroute.proxy.tally import Tally

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.05


class Admin:
    def __init__(
        self, fleet: Fleet, tally: Tally, recorder: Recorder | None, token: str | None
    ) -> None:
        self._token = token
        self._fleet = fleet
        self._tally = tally
        self._metrics = Metrics(fleet, tally, recorder)
        self._insights = InsightsApi(recorder)

    def app(self) -> web.Application:
        app = web.Application(middlewares=[guard(self._token, dashboard.FILES)])
        app.add_routes(
            [
                *dashboard.routes(),
                *self._insights.routes(),
                web.get("/metrics", self._scrape),
                web.get("/api/workers", self._workers),
                web.post("/api/workers/{name}/{action:drain|resume}", self._drain),
                web.get("/api/tokenizers", self._tokenizers),
            ]
        )
        return app

    async def _scrape(self, _: web.Request) -> web.Response:
        return web.Response(
            body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def _workers(self, _: web.Request) -> web.Response:
        workers = [describe_worker(worker, self._tally) for worker in self._fleet.workers]
        return web.json_response({"workers": workers, "held_requests": self._fleet.scheduler.held})

    async def _drain(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        worker = next((worker for worker in self._fleet.workers if worker.name == name), None)
        if worker is None:
            return web.json_response({"error": f"no worker is named {name}"}, status=404)
        worker.draining = request.match_info["action"] == "drain"
        log.info("%s is %s", name, "draining" if worker.draining else "back in rotation")
        while "wait" in request.query and worker.draining and worker.in_flight:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        return web.json_response(describe_worker(worker, self._tally))

    async def _tokenizers(self, _: web.Request) -> web.Response:
        tokenizers = [
            {"model": model, "status": reader.status, "counts": reader.counts}
            for model, reader in self._fleet.readers.all().items()
        ]
        return web.json_response({"tokenizers": tokenizers})
