"""The main port's routes. They are the whole allow-list: nothing else reaches a worker."""

from functools import partial

import msgspec
from aiohttp import web

from warmroute.api import Api
from warmroute.fleet.fleet import Fleet
from warmroute.prompt.memo import Memo
from warmroute.proxy.body import parse_body
from warmroute.proxy.candidates import Candidates
from warmroute.proxy.dispatch import Dispatcher
from warmroute.proxy.front import Front
from warmroute.proxy.intake import Intake
from warmroute.proxy.warm import WARM_PATH, warm

_BY_LOAD = ("/v1/embeddings", "/v1/messages/count_tokens")
_STORED = r"/v1/responses/{id:[\w-]{1,200}}"


class Proxy:
    def __init__(self, fleet: Fleet, front: Front, intake: Intake, dispatcher: Dispatcher) -> None:
        self._fleet = fleet
        self._front = front
        self._intake = intake
        self._dispatcher = dispatcher

    def app(self) -> web.Application:
        app = web.Application(middlewares=[*self._intake.middlewares, self._front.handle])
        app.add_routes(
            [
                *(web.post(api.path, partial(self._generate, api)) for api in Api),
                *(web.post(path, self._by_load) for path in _BY_LOAD),
                web.get(_STORED, self._stored, allow_head=False),
                web.post(f"{_STORED}/cancel", self._stored),
                web.post(WARM_PATH, partial(warm, self._intake, self._dispatcher)),
                web.get("/v1/models", self._models),
                web.get("/health", self._health),
                web.get("/ready", self._ready),
            ]
        )
        return app

    async def _generate(self, api: Api, request: web.Request) -> web.StreamResponse:
        intake = self._intake
        parsed = await intake.parse(request, api, await intake.read(request))
        call = intake.call(request, api, parsed.raw, parsed.body, parsed.memo)
        candidates = intake.candidates(parsed.body)
        await self._dispatcher.stored.prepare(call, parsed.body, candidates)
        job = await intake.job(call, parsed.body, parsed.memo, candidates)
        del parsed
        return await self._dispatcher.send(call, job, candidates)

    async def _by_load(self, request: web.Request) -> web.StreamResponse:
        raw = await self._intake.read(request)
        body = parse_body(raw)
        call = self._intake.call(request, None, raw, body, Memo())
        return await self._dispatcher.send(call, None, self._intake.candidates(body))

    async def _stored(self, request: web.Request) -> web.StreamResponse:
        call = self._intake.call(request, None, b"", {}, Memo())
        candidates = Candidates(self._fleet.workers, model="")
        await self._dispatcher.stored.pin(call, request.match_info["id"], candidates)
        return await self._dispatcher.send(call, None, candidates)

    async def _models(self, _: web.Request) -> web.Response:
        listing = {"object": "list", "data": list(self._fleet.cards().values())}
        return web.Response(body=msgspec.json.encode(listing), content_type="application/json")

    async def _health(self, _: web.Request) -> web.Response:
        """Liveness: it depends on no worker and not on Redis."""
        return web.json_response({"status": "ok"})

    async def _ready(self, _: web.Request) -> web.Response:
        problem = self._fleet.why_unready()
        return web.json_response({"status": problem or "ready"}, status=503 if problem else 200)
