"""Samples a router's memory each minute while conversations come and go on simulated workers.

Settings are the defaults, except that insights and parsed prompts get little memory. That and the
long turns fill the bounded caches in the first minutes, so that later growth means a leak.
Linux only.
"""

import argparse
import asyncio
import re
import statistics
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import aiohttp

from tests.support.cluster import CHAT, INSTANT, chat, sim_workers
from tests.support.command import ANY_PORTS, read_until, started
from warmroute.process import run_until_signal
from warmroute_bench.traffic.words import filler
from warmroute_bench.worker import write_tokenizer

CLIENTS = 4
PAUSE_SECONDS = 0.6
CACHE_BYTES = 8 << 20


def resident_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024


async def converse(http: aiohttp.ClientSession, url: str, rng: Random, seen: Counter[str]) -> None:
    """One conversation after another. Some turns stream, and some of those are abandoned."""
    while True:
        turns: list[str] = []
        seen["conversations"] += 1
        for _ in range(rng.randint(1, 3)):
            tokens = rng.choice((200, 6000, 12_000))
            turns.append(filler(rng, tokens))
            body = chat(*turns, stream=rng.random() < 0.7, max_tokens=8)
            async with http.post(url + CHAT, json=body) as response:
                await (response.content.readany() if rng.random() < 0.1 else response.read())
            seen.update({f"status {response.status}": 1, "new tokens": tokens})
            turns.append(filler(rng, 8))
            await asyncio.sleep(PAUSE_SECONDS)


async def soak(folder: Path, minutes: int) -> None:
    config = replace(INSTANT, block_size=16, capacity_tokens=100_000, replay_batches=100)
    env = {f"WARMROUTE_{name}_MEMORY_BYTES": str(CACHE_BYTES) for name in ("INSIGHTS", "PROMPT")}
    async with sim_workers(write_tokenizer(folder), config, config, config) as sims:
        flags = [f"--worker={sim.url}" for sim in sims]
        async with (
            started("serve", *flags, *ANY_PORTS, env=env) as router,
            aiohttp.ClientSession() as http,
            asyncio.TaskGroup() as group,
        ):
            url = (await read_until(router, r"serving on (\S+),"))[1]
            seen: Counter[str] = Counter()
            tasks = [
                group.create_task(converse(http, url, Random(n), seen)) for n in range(CLIENTS)
            ]
            log = group.create_task(router.stdout.read())
            series = []
            for minute in range(1, minutes + 1):
                await asyncio.sleep(60)
                series.append(resident_mib(router.pid))
                print(f"minute {minute}: {series[-1]:.1f} MiB, {dict(seen)}", flush=True)
                for sim in sims:
                    sim.received.clear()
            for task in tasks:
                task.cancel()
            router.terminate()
    print(log.result().decode(), end="")
    if len(late := series[minutes // 2 :]) > 1:
        slope = statistics.linear_regression(range(len(late)), late).slope
        print(f"second half: {min(late):.1f} to {max(late):.1f} MiB, {slope:+.2f} MiB a minute")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    with tempfile.TemporaryDirectory() as folder:
        run_until_signal(soak(Path(folder), parser.parse_args().minutes))


if __name__ == "__main__":
    main()
