"""Loads one router process with thousands of streams, or with very large bodies. Linux only.

Workers are simulated. Stalls are measured inside the router, as gaps in a 1 ms timer on its loop.
"""

import argparse
import asyncio
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec

from scripts.soak import resident_mib
from tests.support.cluster import CHAT, INSTANT, chat, sim_workers, text, until
from tests.support.command import read_until, started
from warmroute.process import run_until_signal, settle_heap
from warmroute.router import run_router
from warmroute.settings import Settings
from warmroute_bench.worker import WorkerConfig, write_tokenizer

BODY_BYTES = 20_000_000
HOLD_SECONDS = 15


async def watched_router(workers: list[str]) -> None:
    """At SIGUSR1, prints the longest stalls since the last one."""
    worst = {"wall": 0.0, "own": 0.0, "loop CPU": 0.0}

    def report() -> None:
        print("stall:", ", ".join(f"{k} {v * 1000:.0f} ms" for k, v in worst.items()), flush=True)
        worst.update(dict.fromkeys(worst, 0.0))

    def clocks() -> tuple[float, ...]:
        return time.monotonic(), time.process_time(), time.thread_time()

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, report)
    async with run_router(Settings(workers=workers, port=0, admin_port=0)) as router:
        settle_heap()
        print(f"serving on {router.url},", flush=True)
        while True:
            before = clocks()
            await asyncio.sleep(0.001)
            wall, process, thread = (b - a for a, b in zip(before, clocks(), strict=True))
            # The process's CPU time leaves out other programs, and counts a thread with the GIL.
            for name, seconds in zip(worst, (wall, min(wall, process), thread), strict=True):
                worst[name] = max(worst[name], seconds)


class Subject(NamedTuple):
    http: aiohttp.ClientSession
    url: str
    process: asyncio.subprocess.Process

    async def stalls(self) -> str:
        os.kill(self.process.pid, signal.SIGUSR1)
        return (await read_until(self.process, r"stall: .*"))[0]

    @property
    def memory(self) -> str:
        return f"{resident_mib(self.process.pid):.0f} MiB"


@asynccontextmanager
async def subject(tokenizer: Path, *configs: WorkerConfig) -> AsyncIterator[Subject]:
    command = (sys.executable, "-m", "scripts.stress", "router")
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with (
        sim_workers(tokenizer, *configs) as sims,
        started(*(f"--worker={sim.url}" for sim in sims), command=command) as process,
        aiohttp.ClientSession(connector=connector, timeout=timeout) as http,
    ):
        url = (await read_until(process, r"serving on (\S+),"))[1]
        async with http.post(url + CHAT, json=chat("Hi", max_tokens=1)) as response:
            await response.read()
        yield Subject(http, url, process)
        process.terminate()
        print((await process.communicate())[0].decode()[:2000], end="")


async def many_streams(tokenizer: Path, count: int) -> None:
    slow = WorkerConfig(speed=0.04, max_running=count, capacity_tokens=10_000_000)
    seen: Counter[str] = Counter()
    async with subject(tokenizer, *[slow] * 4) as router:

        async def stream(number: int) -> None:
            body = chat(text(10, number), stream=True, max_tokens=1000)
            try:
                async with router.http.post(router.url + CHAT, json=body) as response:
                    seen[f"status {response.status}"] += 1
                    async for _ in response.content.iter_any():
                        seen["chunks"] += 1
            finally:
                seen["ended"] += 1

        print(f"idle: {router.memory}")
        streams = []
        for number in range(count):
            streams.append(asyncio.create_task(stream(number)))
            await asyncio.sleep(0.002)
        await until(lambda: seen["status 200"] + seen["ended"] >= count, 120)
        print(f"while opening, {await router.stalls()}")
        seen["chunks"], probes, end = 0, [], time.monotonic() + HOLD_SECONDS
        while time.monotonic() < end:
            for path in ("/health", "/ready"):
                began = time.monotonic()
                async with router.http.get(router.url + path) as response:
                    seen[f"probe {response.status}"] += 1
                probes.append((time.monotonic() - began) * 1000)
                await asyncio.sleep(0.05)
        print(f"{count - seen['ended']} streams held for {HOLD_SECONDS} s: {router.memory}")
        print(f"{dict(seen)}\n{await router.stalls()}")
        print(f"probes: median {statistics.median(probes):.1f} ms, longest {max(probes):.0f} ms")
        for task in streams:
            task.cancel()
        await asyncio.gather(*streams, return_exceptions=True)


def large_bodies() -> Iterator[tuple[str, bytes]]:
    words = text(BODY_BYTES // 4)
    yield "a million tokens", msgspec.json.encode(chat(text(1_000_000, 1)))
    yield "one text", msgspec.json.encode(chat(words[:BODY_BYTES]))
    for count in (2001, 99_999):
        size = BODY_BYTES // count - 32
        contents = (words[at * size : (at + 1) * size] for at in range(count))
        yield f"{count} messages", msgspec.json.encode(chat(*contents))


async def send_large_bodies(tokenizer: Path, context: int) -> None:
    print(f"context of {context} tokens")
    config = replace(INSTANT, max_model_len=context, capacity_tokens=2 * context)
    async with subject(tokenizer, config) as router:
        for name, body in large_bodies():
            await router.stalls()
            began = time.monotonic()
            async with router.http.post(router.url + CHAT, data=BytesIO(body)) as response:
                await response.read()
            took = time.monotonic() - began
            # Events and insights follow the answer.
            await asyncio.sleep(2)
            tokens = response.headers.get("x-warmroute-prompt-tokens", "no")
            print(
                f"  {name} ({len(body) / 1e6:.1f} MB): status {response.status} in {took:.1f} s, "
                f"{tokens} tokens, {router.memory}, {await router.stalls()}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("streams").add_argument("--count", type=int, default=5000)
    parts.add_parser("bodies").add_argument("--context", type=int, default=131_072)
    parts.add_parser("router", help="what the others start").add_argument(
        "--worker", action="append"
    )
    options = parser.parse_args()
    if options.part == "router":
        return run_until_signal(watched_router(options.worker))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = write_tokenizer(Path(folder))
        if options.part == "streams":
            return run_until_signal(many_streams(tokenizer, options.count))
        return run_until_signal(send_large_bodies(tokenizer, options.context))


if __name__ == "__main__":
    main()
