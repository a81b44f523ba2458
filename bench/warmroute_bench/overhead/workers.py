"""Workers that answer at once. They run in the client's event loop and know its turns."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from warmroute.api import Api, Body
from warmroute_bench.engine import Cleared, Engine, Stored
from warmroute_bench.overhead.agents import MODEL
from warmroute_bench.overhead.cases import Kind
from warmroute_bench.overhead.turns import BLOCK_SIZE, Turn, number_in
from warmroute_bench.worker import Faults, WorkerConfig, status
from warmroute_bench.worker.jobs import Options
from warmroute_bench.worker.publisher import Endpoints, Publisher
from warmroute_bench.worker.replies import REPLIES
from warmroute_bench.worker.routes import json_response
from warmroute_bench.worker.server import MAX_BODY_BYTES

# Nothing is ever evicted, and no router has a reason to hold a request.
CAPACITY_TOKENS = 32_000_000
CONFIG = WorkerConfig(model=MODEL, block_size=BLOCK_SIZE, replay_batches=1000)
_STEP_BLOCKS = CONFIG.token_budget // BLOCK_SIZE
_WITH_USAGE = msgspec.convert({"stream_options": {"include_usage": True}}, Options)


@dataclass(slots=True, eq=False)
class Flight:
    """One turn on its way through one router: what the client and the workers saw of it."""

    turn: Turn
    worker: "InstantWorker | None" = None
    cached_tokens: int = 0
    renders: int = 0
    chunks: int = 0
    chunk_arrived: asyncio.Event = field(default_factory=asyncio.Event)
    first_byte_seconds: float = 0.0
    headers: Mapping[str, str] = field(default_factory=dict)


Flights = dict[int | None, Flight]


class InstantWorker:
    def __init__(self, flights: Flights) -> None:
        self.url = ""
        self.endpoints = Endpoints.choose(CONFIG, tcp=True)
        self.blocks: set[int] = set()
        self._flights = flights
        self._publisher = Publisher(self.endpoints, CONFIG, Faults())

    @asynccontextmanager
    async def serve(self, model: Path, renders_in_code: bool) -> AsyncIterator["InstantWorker"]:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.add_routes(web.post(api.path, self._generate) for api in Api)
        app.add_routes(web.post(f"{api.path}/render", self._render) for api in Api)
        for path, body in self._documents(model, renders_in_code).items():
            app.router.add_get(path, partial(_document, body))
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield self
        finally:
            await runner.cleanup()
            await self._publisher.close()

    def announce(self, turn: Turn) -> None:
        """Stores the turn's new blocks, with an event for each step of their prefill."""
        keys = turn.job.keys
        for start in range(self._held(turn), len(keys), _STEP_BLOCKS):
            step = keys[start : start + _STEP_BLOCKS]
            self.blocks.update(step)
            self._publisher.publish([Stored(turn.job, start, step)])

    def clear(self) -> None:
        self.blocks.clear()
        self._publisher.publish([Cleared()])

    def _held(self, turn: Turn) -> int:
        return bisect_left(turn.job.keys, True, key=lambda key: key not in self.blocks)

    def _documents(self, model: Path, renders_in_code: bool) -> dict[str, Body | str]:
        started = time.time()
        idle = Engine(CONFIG.profile, block_size=BLOCK_SIZE, capacity_tokens=CAPACITY_TOKENS)
        fingerprint = status.render_fingerprint(model)
        if renders_in_code:
            name = fingerprint["render_fingerprint"]
            fingerprint["render_fingerprint"] = name.replace("renderer=hf", "renderer=mistral")
        return {
            "/health": "",
            "/metrics": status.metrics(CONFIG, idle, started),
            "/version": {"version": status.VLLM_VERSION},
            "/v1/models": status.models(CONFIG, model, CAPACITY_TOKENS, started),
            "/kv_event_sources": status.event_sources(CONFIG, self.endpoints),
            "/inference/v1/render_fingerprint": fingerprint,
        }

    def _flight(self, body: bytes) -> Flight:
        if flight := self._flights.get(number_in(body)):
            return flight
        raise web.HTTPBadRequest(text="This is none of the benchmark's requests.")

    async def _render(self, request: web.Request) -> web.Response:
        flight = self._flight(await request.read())
        flight.renders += 1
        several = flight.turn.case.api is Api.COMPLETIONS
        rendered = {"token_ids": msgspec.Raw(flight.turn.render()), "model": MODEL}
        return json_response([rendered] if several else rendered)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        flight = self._flight(body := await request.read())
        turn, job = flight.turn, flight.turn.job
        flight.worker = self
        flight.cached_tokens = min(self._held(turn), (job.prompt_tokens - 1) // BLOCK_SIZE)
        flight.cached_tokens *= BLOCK_SIZE
        options = _WITH_USAGE if body.rfind(b'"include_usage"') >= 0 else job.options
        served = replace(job, cached_tokens=flight.cached_tokens, options=options)
        reply = REPLIES[turn.case.api](served, CONFIG)
        if not job.options.stream:
            return json_response(reply.whole())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        unsent = reply.accepted() + reply.opening() + reply.token(0)
        for index in range(1, job.output_tokens):
            await response.write(unsent)
            while turn.case.kind is Kind.PACED and flight.chunks < index:
                await flight.chunk_arrived.wait()
                flight.chunk_arrived.clear()
            unsent = reply.token(index)
        await response.write_eof(unsent + reply.closing())
        return response


async def _document(body: Body | str, _: web.Request) -> web.Response:
    return web.Response(text=body) if isinstance(body, str) else json_response(body)
