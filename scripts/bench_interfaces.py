"""Times what users call besides the inference APIs: commands, the admin port and the dashboard.

Everything runs as a child process with default settings. Linux only; the dashboard needs Chromium.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import aiohttp
import msgspec
from playwright.async_api import async_playwright
from redis.asyncio import Redis

from tests.dashboard.conftest import FLAGS
from tests.insights.records import record
from tests.support.cluster import INSTANT, sim_workers
from tests.support.command import COMMAND
from warmroute.api import Api
from warmroute.insights.store import Limits, Store
from warmroute.process import run_until_signal
from warmroute_bench.overhead.agents import Agent
from warmroute_bench.overhead.cases import Case, Kind
from warmroute_bench.overhead.command import TOKENIZER
from warmroute_bench.overhead.model import find_tokenizer, write_model
from warmroute_bench.overhead.programs import Running, run_warmroute
from warmroute_bench.overhead.usage import command_line, cpu_seconds, resident_bytes
from warmroute_bench.overhead.workers import InstantWorker
from warmroute_bench.worker import write_tokenizer

PARTS = ("commands", "explain", "doctor", "sim", "admin")
# Conversations that were recorded, and workers. The store keeps the last 20,000 conversations.
FLEETS = ((100, 4), (10_000, 64), (100_000, 256))
EXPLAINED_BYTES = (4 << 10, 512 << 10, 5 << 20)
MODULES = (
    *("warmroute.router", "warmroute.insights.explain", "warmroute.doctor.report"),
    *("warmroute_bench.cli", "warmroute_bench.sim.batch", "warmroute_bench.report"),
)
REPEATS = 3
CLIENTS = 60
BATCH = 200
LONGEST = f"{2**40:016x}"
ROUTES = (
    "GET /metrics",
    "GET /api/workers",
    "GET /api/tokenizers",
    "GET /api/insights",
    "GET /api/breaks?limit=100",
    "GET /api/conversations",
    "GET /api/conversations?order=lost&limit=500",
    "GET /api/conversations?search=task-99",
    f"GET /api/conversations/{LONGEST}",
    "POST /api/workers/worker-1/drain",
    "POST /api/workers/worker-1/resume",
)
# Each page, and what it shows once it has its data.
PAGES = {
    "#/": "text=Costliest breaks",
    "#/conversations": "tbody tr",
    f"#/conversations/{LONGEST}": "button.column",
}


class Figures(NamedTuple):
    """Seconds and bytes."""

    wall: float | None = None
    cpu: float | None = None
    # The router's CPU time while a request to /health waited, at the most.
    held: float | None = None
    memory: float | None = None


def show(name: str, size: str, figures: Figures) -> None:
    scaled = zip(figures, (1e3, 1e3, 1e3, 1e-6), strict=True)
    cells = ["" if value is None else f"{value * unit:,.1f}" for value, unit in scaled]
    print(f"{name:50}{size:>16}" + "".join(f"{cell:>11}" for cell in cells), flush=True)


def best(runs: list[Figures]) -> Figures:
    """Other work on the machine only ever adds time."""
    return Figures(*(None if None in column else min(column) for column in zip(*runs, strict=True)))


def run_once(arguments: tuple[object, ...], status: int) -> Figures:
    with tempfile.TemporaryFile() as output:
        # A child's peak memory starts from its parent's, so a small shell stands between.
        script = '"$@" >&2 & echo $!; wait $!'
        words = ["/bin/sh", "-c", script, "sh", *COMMAND, *map(str, arguments)]
        before, started, peak = os.times(), time.monotonic(), 0
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=output) as shell:
            assert shell.stdout
            pid = int(shell.stdout.readline())
            while shell.poll() is None:
                peak = max(peak, peak_bytes(pid))
                time.sleep(0.005)
        wall, after = time.monotonic() - started, os.times()
        if shell.returncode != status:
            output.seek(0)
            raise SystemExit(
                f"{arguments} ended with {shell.returncode}:\n{output.read().decode()}"
            )
    return Figures(wall, sum(after[2:4]) - sum(before[2:4]), None, peak)


def peak_bytes(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return 0


async def command(
    name: str, size: str, *arguments: object, status: int = 0, repeats: int = REPEATS
) -> None:
    runs = [await asyncio.to_thread(run_once, arguments, status) for _ in range(repeats)]
    show(f"warmroute {name}", size, best(runs))


async def explain(folder: Path, model: Path, seed: int) -> None:
    for size in EXPLAINED_BYTES:
        agent = Agent(Case(Kind.BREAK, Api.MESSAGES, size >> 10), size, f"{seed} {size}")
        files = [folder / "before.json", folder / "after.json"]
        for file in files:
            file.write_bytes(msgspec.json.encode(agent.body(stream=True)))
            agent.advance("")
            agent.break_cache()
        arguments = "explain", *files, "--tokenizer", model
        await command("explain", f"{size >> 10:,} KB", *arguments, status=1, repeats=1)


async def doctor(folder: Path) -> None:
    async with sim_workers(write_tokenizer(folder / "small"), *[INSTANT] * 20) as sims:
        for count in (2, 20):
            flags = [f"--worker={sim.url}" for sim in sims[:count]]
            await command("doctor", f"{count} workers", "doctor", *flags, repeats=1)


def batches(count: int, rng: Random) -> Iterator[tuple[float, list]]:
    """Conversations of one turn through the last day, and one as long as any that is kept."""
    now, step = time.time(), min(BATCH, count // 20)
    for start in range(0, count, step):
        when = now - 23 * 3600 * (1 - start / count) ** 3
        yield (
            when,
            [
                record(n, f"client-{rng.randrange(CLIENTS)}", rng.choice((0, 0, n)), when=when)
                for n in range(start, start + step)
            ],
        )
    yield now, [record(int(LONGEST, 16), lost=rng.choice((0, 0, 900))) for _ in range(500)]


async def fill(router: Running, count: int, rng: Random) -> None:
    words = next(words for pid in router.pids if "--unixsocket" in (words := command_line(pid)))
    async with Redis(unix_socket_path=words[words.index("--unixsocket") + 1]) as redis:
        store = Store(redis, Limits(24 * 3600))
        for when, records in batches(count, rng):
            with patch("warmroute.insights.store.time") as clock:
                clock.time.return_value = when
                await store.write(records)


async def call(http: aiohttp.ClientSession, router: Running, route: str, body: object) -> Figures:
    method, path = route.split()
    before, started = cpu_seconds(router.pids), time.monotonic()
    async with http.request(method, router.admin_url + path, json=body) as response:
        await response.read()
    return Figures(time.monotonic() - started, cpu_seconds(router.pids) - before)


async def held(http: aiohttp.ClientSession, router: Running, route: str) -> float:
    calling, longest = asyncio.create_task(call(http, router, route, None)), 0.0
    while not calling.done():
        before = cpu_seconds(router.pids[:1])
        async with http.get(router.url + "/health") as response:
            await response.read()
        longest = max(longest, cpu_seconds(router.pids[:1]) - before)
    await calling
    return longest


async def routes(router: Running, size: str, spare: str) -> None:
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        for route in ROUTES:
            runs = [await call(http, router, route, None) for _ in range(REPEATS)]
            longest = min([await held(http, router, route) for _ in range(REPEATS)])
            show(route.replace(LONGEST, "ID (500 turns)"), size, best(runs)._replace(held=longest))
        show(
            "POST /api/workers", size, await call(http, router, "POST /api/workers", {"url": spare})
        )
        removal = "DELETE /api/workers/worker-0"
        show(removal, size, await call(http, router, removal, None))


async def dashboard(new_page: Callable, router: Running, size: str) -> None:
    """Its CPU time is that of the page's main thread."""
    for address, shown in PAGES.items():
        page = await new_page()
        devtools = await page.context.new_cdp_session(page)
        await devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        started = time.monotonic()
        await page.goto(f"{router.admin_url}/{address}")
        await page.locator(shown).first.wait_for()
        wall = time.monotonic() - started
        metrics = (await devtools.send("Performance.getMetrics"))["metrics"]
        cpu = next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")
        show(f"dashboard {address.replace(LONGEST, 'ID (500 turns)')}", size, Figures(wall, cpu))
        await page.close()


async def admin(model: Path, seed: int) -> None:
    async with AsyncExitStack() as stack:
        enter, browser = stack.enter_async_context, None
        if path := shutil.which("chromium") or shutil.which("chromium-browser"):
            chromium = (await enter(async_playwright())).chromium
            browser = await enter(await chromium.launch(executable_path=path, args=FLAGS))
        else:
            print("The dashboard is not timed: there is no chromium on the path.")
        urls: list[str] = []
        for conversations, workers in FLEETS:
            while len(urls) <= workers:
                urls.append((await enter(InstantWorker({}).serve(model, False))).url)
            started = time.monotonic()
            async with run_warmroute(urls[:workers], ()) as router:
                wall, cpu = time.monotonic() - started, cpu_seconds(router.pids)
                memory = resident_bytes(router.pids)
                show("start until /ready", f"{workers} workers", Figures(wall, cpu, None, memory))
                await asyncio.sleep(1)
                cpu, memory = cpu_seconds(router.pids) - cpu, resident_bytes(router.pids)
                show("an idle second", f"{workers} workers", Figures(None, cpu, None, memory))
                await fill(router, conversations, Random(seed))
                size = f"{conversations:,} / {workers}"
                show("with records", size, Figures(memory=resident_bytes(router.pids)))
                if browser:
                    await dashboard(browser.new_page, router, size)
                await routes(router, size, urls[workers])


async def main(parts: list[str], tokenizer: str, seed: int) -> None:
    print("Sizes such as 100 / 4 are conversations recorded and workers. Valkey is included.")
    headings = ("wall ms", "CPU ms", "held ms", "memory MB")
    print(" " * 66 + "".join(f"{heading:>11}" for heading in headings))
    # An installed package has its bytecode, so compiling it is not what is timed.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([sys.executable, "-c", f"import {', '.join(MODULES)}"], check=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_model(folder / "model", find_tokenizer(tokenizer), None)
        if "commands" in parts:
            for flag in ("--version", "--help"):
                await command(flag, "", flag)
        if "explain" in parts:
            await explain(folder, model, seed)
        if "doctor" in parts:
            await doctor(folder)
        if "sim" in parts:
            await command("bench sim", "", "bench", "sim", repeats=1)
        if "admin" in parts:
            await admin(model, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="Repeat for each part.")
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    run_until_signal(main(options.only or PARTS, options.tokenizer, options.seed))
