"""The main port's routes. They are the whole allow-list: nothing else reaches a worker."""

from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from warmroute.api import Api
from warmroute.fleet.fleet import Fleet
from warmroute.proxy import headers
from warmroute.proxy.body import check_prompt, parse_body
from warmroute.proxy.dispatch import Dispatcher
from warmroute.proxy.errors import ApiError
from warmroute.proxy.intake import Intake, new_call
from warmroute.proxy.tally import Tally
from warmroute.proxy.warm import WARM_PATH, warm

_BY_LOAD = ("/v1/embeddings", "/v1/messages/count_tokens")


class Proxy:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, tally: Tally, max_body: int) -> None:
        self._fleet = fleet
        self.intake = Intake(fleet, max_body)
        self._dispatcher = dispatcher
        self._tally = tally

    def app(self) -> web.Application:
        app = web.Application(client_max_size=self.intake.max_body, middlewares=[self._errors])
        app.add_routes(
            [
                *(web.post(api.path, partial(self._generate, api)) for api in Api),
                *(web.post(path, self._by_load) for path in _BY_LOAD),
                web.post(WARM_PATH, partial(warm, self.intake, self._dispatcher)),
                web.get("/v1/models", self._models),
                web.get("/health", self._health),
                web.get("/ready", self._ready),
            ]
        )
        return app

    @web.middleware
    async def _errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except ApiError as error:
            refusal = error
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            refusal = ApiError(error.status, f"{request.method} {request.path[:200]} is not served")
        self._tally.refused[refusal.status] += 1
        response = refusal.response(request.path)
        response.headers["x-request-id"] = headers.request_id(request.headers)
        return response

    async def _generate(self, api: Api, request: web.Request) -> web.StreamResponse:
        raw = await self.intake.read(request)
        body = parse_body(raw)
        check_prompt(body, api)
        call, workers = new_call(request, api, raw, body), self.intake.workers_for(body)
        holder = self._dispatcher.holder(body.get("previous_response_id") or "")
        if holder and holder in workers:
            workers = [holder]
        job = await self.intake.job(call, body, workers)
        del body
        return await self._dispatcher.send(call, job, workers)

    async def _by_load(self, request: web.Request) -> web.StreamResponse:
        raw = await self.intake.read(request)
        body = parse_body(raw)
        call = new_call(request, None, raw, body)
        return await self._dispatcher.send(call, None, self.intake.workers_for(body))

    async def _models(self, _: web.Request) -> web.Response:
        listing = {"object": "list", "data": list(self._fleet.cards().values())}
        return web.Response(body=msgspec.json.encode(listing), content_type="application/json")

    async def _health(self, _: web.Request) -> web.Response:
        """Liveness: it depends on no worker and not on Redis."""
        return web.json_response({"status": "ok"})

    async def _ready(self, _: web.Request) -> web.Response:
        if self._fleet.ready:
            return web.json_response({"status": "ready"})
        return web.json_response({"status": "no worker is up"}, status=503)
