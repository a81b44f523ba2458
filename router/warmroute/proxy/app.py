"""The main port's routes. They are the whole allow-list: nothing else reaches a worker."""

import codecs
from collections.abc import Sequence
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from warmroute.api import Api, Body
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import Worker
from warmroute.prompt.opening import opening
from warmroute.proxy import headers
from warmroute.proxy.body import parse_body, with_fields
from warmroute.proxy.dispatch import Dispatcher, usable
from warmroute.proxy.errors import ApiError
from warmroute.proxy.relay import Call
from warmroute.proxy.tally import Tally
from warmroute.scheduling.request import Job

_BY_LOAD = ("/v1/embeddings", "/v1/messages/count_tokens")


class Proxy:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, tally: Tally, max_body: int) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._tally = tally
        self._max_body = max_body

    def app(self) -> web.Application:
        app = web.Application(client_max_size=self._max_body, middlewares=[self._errors])
        app.add_routes(
            [
                *(web.post(api.path, partial(self._generate, api)) for api in Api),
                *(web.post(path, self._by_load) for path in _BY_LOAD),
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
        call, body = await self._read(request, api)
        model, workers = self._workers_for(body)
        if holder := self._dispatcher.holder(body.get("previous_response_id") or ""):
            workers = [holder] if holder in workers else workers
        first = (usable(workers) or workers)[0]
        assert first.reader and first.models
        job = Job(
            model=first.models.root,
            prompt=await first.reader.read(api, body, call.body),
            adapter=model if model in first.models.adapters else None,
            salt=body.get("cache_salt"),
            opening=opening(api, body) ^ headers.session_hint(request.headers),
            streamed=bool(body.get("stream")),
        )
        options = body.get("stream_options") or {}
        if job.streamed and api in (Api.CHAT, Api.COMPLETIONS) and not options.get("include_usage"):
            # Rates are learned from usage, which these two APIs stream only on request.
            wanted = {**options, "include_usage": True}
            # vLLM ignores this option without `include_usage`, and must go on ignoring it.
            wanted.pop("continuous_usage_stats", None)
            call.body = with_fields(call.body, body, {"stream_options": wanted})
            call.hide_usage = True
        del body  # A stream can last minutes, and the parsed form is the larger one.
        return await self._dispatcher.send(call, job, workers)

    async def _by_load(self, request: web.Request) -> web.StreamResponse:
        call, body = await self._read(request, None)
        return await self._dispatcher.send(call, None, self._workers_for(body)[1])

    async def _read(self, request: web.Request, api: Api | None) -> tuple[Call, Body]:
        too_large = f"the body is larger than the limit of {self._max_body} bytes (max_body_bytes)"
        if (request.content_length or 0) > self._max_body:
            raise ApiError(413, too_large)
        try:
            raw = (await request.read()).removeprefix(codecs.BOM_UTF8)
        except web.HTTPRequestEntityTooLarge:
            raise ApiError(413, too_large) from None
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise ApiError(400, f"the body could not be read: {error}") from None
        upstream = headers.for_worker(request.headers, headers.request_id(request.headers))
        return Call(request, api, raw, upstream), parse_body(raw, api)

    def _workers_for(self, body: Body) -> tuple[str, Sequence[Worker]]:
        fleet = self._fleet
        model = body.get("model")
        if not model:
            # As on vLLM itself, the model may be left out where there is only one.
            defaults = {worker.models.default for worker in fleet.workers if worker.models}
            if len(defaults) > 1:
                raise ApiError(400, "`model` is required, since several are served", "model")
            model = min(defaults, default="")
        if workers := fleet.serving(model):
            return model, workers
        if not (served := fleet.cards()):
            raise ApiError(503, "no worker is up")
        message = f"The model `{model[:200]}` does not exist. Served: {', '.join(served)}."
        raise ApiError(404, message, "model")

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
