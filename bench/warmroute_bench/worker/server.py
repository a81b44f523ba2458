"""The simulated worker as a server that can be started, stopped and restarted."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple, Self

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from warmroute_bench.engine import Engine, SimPool
from warmroute_bench.worker import status
from warmroute_bench.worker.config import FAULT_POLL_SECONDS, Faults, WorkerConfig
from warmroute_bench.worker.errors import Refusal
from warmroute_bench.worker.jobs import Frontend
from warmroute_bench.worker.publisher import Endpoints, Publisher
from warmroute_bench.worker.routes import Handlers, json_response
from warmroute_bench.worker.runner import Runner

RECEIVED_LIMIT = 256
MAX_BODY_BYTES = 256 << 20
KEEPALIVE_SECONDS = 5
_GUARDED_PATHS = ("/v1", "/v2", "/inference", "/cohere")
_FINISH_POLL_SECONDS = 0.05
_DEFAULTS = WorkerConfig()


class Received(NamedTuple):
    path: str
    headers: Mapping[str, str]
    body: bytes


class SimWorker:
    """Serves in the caller's event loop."""

    def __init__(
        self, tokenizer: Path, config: WorkerConfig = _DEFAULTS, pool: SimPool | None = None
    ) -> None:
        self.pool = pool
        self.tokenizer = tokenizer.resolve()
        self.config = config
        self.faults = Faults()
        self.received: deque[Received] = deque(maxlen=RECEIVED_LIMIT)  # POST requests only.
        self.engine = self._new_engine()
        self.endpoints = None if config.events == "off" else Endpoints.choose(config)
        self._port = config.port
        self._answering = 0
        self._cleanup = AsyncExitStack()

    @property
    def url(self) -> str:
        return str(URL.build(scheme="http", host=self.config.host, port=self._port))

    async def start(self) -> None:
        """Start with an empty cache. After a `stop`, the addresses are the same as before."""
        self.engine = self._new_engine()
        max_model_len = min(self.config.max_model_len, self.engine.max_request_tokens)
        frontend = await asyncio.to_thread(Frontend, self.tokenizer, self.config, max_model_len)
        async with AsyncExitStack() as stack:
            publisher = None
            if self.endpoints:
                publisher = Publisher(self.endpoints, self.config, self.faults)
                stack.push_async_callback(publisher.close)
            runner = Runner(self.engine, self.config.speed, self.faults, publisher)
            stack.callback(asyncio.create_task(runner.run()).cancel)

            app = web.Application(middlewares=[self._gate], client_max_size=MAX_BODY_BYTES)
            app.add_routes(Handlers(self.config, self.faults, frontend, runner).routes())
            app.add_routes(self._status_routes(max_model_len))
            server = web.AppRunner(
                app,
                handler_cancellation=True,
                access_log=None,
                keepalive_timeout=KEEPALIVE_SECONDS,
                shutdown_timeout=0.1,
            )
            await server.setup()
            stack.push_async_callback(_crash, server)
            await web.TCPSite(server, self.config.host, self._port, backlog=2048).start()
            self._port = server.addresses[0][1]
            self._cleanup = stack.pop_all()

    async def stop(self) -> None:
        """End as a killed process does: connections break, and no event says so."""
        await self._cleanup.aclose()

    async def finish_requests(self, seconds: float) -> None:
        """Wait until no request is being answered, or this long."""
        deadline = time.monotonic() + seconds
        while self._answering and time.monotonic() < deadline:
            await asyncio.sleep(_FINISH_POLL_SECONDS)

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def _new_engine(self) -> Engine:
        config = self.config
        return Engine(
            config.profile,
            block_size=config.block_size,
            capacity_tokens=config.capacity_tokens,
            token_budget=config.token_budget,
            max_running=config.max_running,
            prefix_caching=config.prefix_caching,
            host_tokens=config.host_tokens,
            pool=self.pool,
        )

    def _status_routes(self, max_model_len: int) -> list[web.RouteDef]:
        config, engine, started = self.config, self.engine, time.time()
        documents = {
            "/version": {"version": status.VLLM_VERSION},
            "/v1/models": status.models(config, self.tokenizer, max_model_len, started),
            "/kv_event_sources": status.event_sources(config, self.endpoints),
            "/inference/v1/render_fingerprint": status.render_fingerprint(self.tokenizer),
        }

        async def document(request: web.Request) -> web.Response:
            return json_response(documents[request.path])

        def text(content: Callable[[], str]) -> Handler:
            async def handler(_: web.Request) -> web.Response:
                return web.Response(text=content())

            return handler

        async def reset(_: web.Request) -> web.Response:
            return json_response({"success": engine.reset_cache()})

        return [
            *(web.get(path, document) for path in documents),
            web.get("/health", text(str)),
            web.get("/health_generate", text(str)),
            web.get("/metrics", text(lambda: status.metrics(config, engine, started))),
            web.post("/reset_prefix_cache", reset),
        ]

    @web.middleware
    async def _gate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "POST":  # Probes would crowd out what a test looks for.
            self.received.append(Received(request.path, request.headers, await request.read()))
        while self.faults.hang:
            await asyncio.sleep(FAULT_POLL_SECONDS)
        key = self.config.api_key
        guarded = key and request.path.startswith(_GUARDED_PATHS)
        if guarded and request.headers.get("Authorization") != f"Bearer {key}":
            return json_response({"error": "Unauthorized"}, 401)
        self._answering += 1
        try:
            return await handler(request)
        except Refusal as refusal:
            return json_response(refusal.body(request.path), refusal.status)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            return json_response({"detail": error.reason}, error.status)
        finally:
            self._answering -= 1


async def _crash(server: web.AppRunner) -> None:
    for site in server.sites:
        await site.stop()
    for connection in server.server.connections if server.server else ():
        if connection.transport:
            connection.transport.abort()
    await server.cleanup()
