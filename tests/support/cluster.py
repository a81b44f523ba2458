"""A real router, with its embedded Valkey, in front of simulated or real workers."""

import asyncio
import math
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from random import Random

import aiohttp

from warmroute.router import run_router
from warmroute.settings import Settings
from warmroute_bench.traffic.words import filler
from warmroute_bench.worker import SimWorker, WorkerConfig

INSTANT = WorkerConfig(speed=math.inf)
CHAT = "/v1/chat/completions"


def text(tokens, seed=0):
    return filler(Random(seed), tokens)


def chat(*contents, system=None, **fields):
    """A chat body whose messages alternate between user and assistant."""
    messages = [{"role": "system", "content": system}] if system else []
    for at, content in enumerate(contents):
        messages.append({"role": ("user", "assistant")[at % 2], "content": content})
    return {"model": "sim", "messages": messages, "max_tokens": 2} | fields


async def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


@dataclass
class Result:
    status: int
    headers: dict
    json: dict

    @property
    def worker(self):
        return int(self.headers["x-warmroute-worker"].removeprefix("worker-"))

    @property
    def predicted(self):
        return int(self.headers["x-warmroute-predicted-cached-tokens"])

    @property
    def cached(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]


class Cluster:
    def __init__(self, router, http, sims=()):
        self.url = router.url
        self.admin_url = router.admin_url
        self.workers = router.fleet.workers
        self.control = router.control
        self.scheduler = router.fleet.scheduler
        self.http = http
        self.sims = sims

    async def post(self, body, path=CHAT, headers=None):
        content = {"data": body} if isinstance(body, bytes) else {"json": body}
        headers = {"Content-Type": "application/json"} | (headers or {})
        async with self.http.post(self.url + path, headers=headers, **content) as response:
            return Result(response.status, response.headers, await response.json())

    async def admin(self, method, path, headers=None, body=None):
        url = self.admin_url + path
        async with self.http.request(method, url, headers=headers, json=body) as response:
            return Result(response.status, response.headers, await response.json())

    def last_received(self, path=CHAT):
        """Of the calls to this path that reached any simulated worker."""
        return [r for sim in self.sims for r in sim.received if r.path == path][-1]

    def stream(self, body, path=CHAT):
        return self.http.post(self.url + path, json=body | {"stream": True})

    @property
    def idle(self):
        loads = [worker.target.load for worker in self.workers]
        return not any(worker.in_flight for worker in self.workers) and not any(
            (load.requests, load.tokens) != load.others or len(load.queue) for load in loads
        )

    async def settle(self):
        """Wait until events have confirmed all that was sent."""
        await until(lambda: self.idle)
        await until(lambda: not any(w.target.cache.assumed_blocks for w in self.workers))


@asynccontextmanager
async def router_for(urls, sims=(), **settings):
    """Every test that uses this also checks that all load counts return to zero."""
    defaults = {"port": 0, "admin_port": 0, "health_interval": 0.1, "shutdown_timeout": 1}
    async with (
        run_router(Settings(workers=urls, **defaults | settings)) as router,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        running = Cluster(router, http, sims)
        yield running
        await until(lambda: running.idle)


@asynccontextmanager
async def sim_workers(tokenizer, *configs, pool=None):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(SimWorker(tokenizer, c, pool=pool)) for c in configs]


@asynccontextmanager
async def cluster(tokenizer, count=2, settings=None, pool=None, **config):
    async with (
        sim_workers(tokenizer, *[replace(INSTANT, **config)] * count, pool=pool) as sims,
        router_for([sim.url for sim in sims], sims, **settings or {}) as running,
    ):
        await until(lambda: all(worker.problem is None for worker in running.workers))
        yield running
