"""Prints the CPU time that telemetry takes for one streamed request of a tenant."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from aiohttp import web
from opentelemetry.sdk.resources import Resource

from tests.support.cluster import CHAT, chat, cluster
from warmroute.telemetry.traces import Traces
from warmroute.telemetry.watcher import Watcher
from warmroute_bench.worker import write_tokenizer


async def real_attempt():
    body, key = chat("Hi", stream=True, max_tokens=5), {"x-api-key": "key"}
    with tempfile.TemporaryDirectory() as folder, patch.object(Watcher, "attempted") as observer:
        async with (
            cluster(write_tokenizer(Path(folder)), 2, {"api_keys": ["key"]}) as running,
            running.http.post(running.url + CHAT, json=body, headers=key) as response,
        ):
            await response.read()
    return observer.call_args.args[0]


async def microseconds(finished, traces):
    watcher, response, rounds = Watcher(), web.Response(), []
    watcher.traces = traces

    async def handler(_):
        if traces:
            traces.introduce(finished.call)
        watcher.attempted(finished)
        return response

    for _ in range(15):
        started = time.thread_time()
        for _ in range(500):
            await watcher.handle(finished.call.request, handler)
        rounds.append((time.thread_time() - started) / 500 * 1e6)
    return statistics.median(rounds)


async def main():
    finished = await real_attempt()
    for name, traces in (("off", None), ("on", Traces(Resource.create(), "warmroute"))):
        print(f"tracing {name}: {await microseconds(finished, traces):.1f} microseconds")


if __name__ == "__main__":
    asyncio.run(main())
