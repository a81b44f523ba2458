"""The admin port's routes."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from warmroute.admin.metrics import Metrics
from warmroute.admin.state import describe_worker
from warmroute.fleet.fleet import Fleet
from warmroute.proxy.tally import Tally


class Admin:
    def __init__(self, fleet: Fleet, tally: Tally) -> None:
        self._fleet = fleet
        self._tally = tally
        self._metrics = Metrics(fleet, tally)

    def app(self) -> web.Application:
        app = web.Application()
        app.add_routes(
            [
                web.get("/", self._index),
                web.get("/metrics", self._scrape),
                web.get("/api/workers", self._workers),
                web.get("/api/tokenizers", self._tokenizers),
            ]
        )
        return app

    async def _index(self, request: web.Request) -> web.Response:
        return web.json_response({"routes": [r.canonical for r in request.app.router.resources()]})

    async def _scrape(self, _: web.Request) -> web.Response:
        return web.Response(
            body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def _workers(self, _: web.Request) -> web.Response:
        workers = [describe_worker(worker, self._tally) for worker in self._fleet.workers]
        return web.json_response({"workers": workers})

    async def _tokenizers(self, _: web.Request) -> web.Response:
        tokenizers = [
            {"model": model, "status": reader.status, "counts": reader.counts}
            for model, reader in self._fleet.readers.all().items()
        ]
        return web.json_response({"tokenizers": tokenizers})
