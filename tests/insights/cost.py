"""Prints the CPU time that insights take for a turn, with that of the Valkey that stores them.

Conversations go through a real router first. Their turns are then given to a new recorder, one
turn of each conversation for each write, which is the dearest order.
"""

import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from random import Random
from statistics import median
from unittest.mock import patch

import uvloop

from tests.insights.support import CHAT_LIKE
from tests.support.cluster import cluster
from warmroute.index.server import connect
from warmroute.insights.recorder import Recorder
from warmroute.process import settle_heap
from warmroute.settings import Settings
from warmroute_bench.harness.session import Message, new_session, tool_round
from warmroute_bench.traffic.words import filler
from warmroute_bench.worker import write_tokenizer

# Kilobytes: conversations, rounds of tool calls before the first turn, and words in each result.
SIZES = {4: (100, 1, 40), 512: (12, 330, 185)}
APPENDS = 3
REPEATS = 5
FINISHED = []


async def played(router, api, conversations, rounds, words):
    """For each step, every conversation's attempt: a first turn, appends, and an edit."""
    steps = [[] for _ in range(APPENDS + 2)]
    for number in range(conversations):
        rng = Random(f"{api} {rounds} {number}")
        session = new_session(rng, "sim", api, filler(Random(0), 60), tool_words=5)
        session.fields = {"prompt_cache_key": f"task-{number}"} if number % 2 else {}
        session.messages.append(Message("user", filler(rng, 40)))
        for _ in range(rounds):
            session.messages += tool_round(rng, words)
        for step in steps:
            if step is steps[-1]:
                session.messages[rounds // 2 * 2 + 2].text = "[cleared]"
            assert (await router.post(session.body(), api.path)).status == 200
            step.append(FINISHED.pop())
            session.messages += tool_round(rng, words)
    return steps


@asynccontextmanager
async def capturing():
    """A router whose finished attempts go to FINISHED, and not to its recorder."""
    worker = {"block_size": 16, "max_model_len": 400_000, "capacity_tokens": 400_000}
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with patch.object(Recorder, "observe", staticmethod(FINISHED.append)):
            # Health checks would run in this process, and be counted.
            running = cluster(write_tokenizer(folder), 4, {"health_interval": 600}, **worker)
            router = await stack.enter_async_context(running)
        yield router


@asynccontextmanager
async def fresh_recorder(router):
    settings = Settings(workers=[router.sims[0].url])
    async with connect(None) as redis, Recorder(settings, router, redis) as recorder:
        yield recorder, redis


async def take(recorder, turns):
    done = recorder.counts["recorded"] + len(turns)
    for finished in turns:
        recorder.observe(finished)
    while recorder.counts["recorded"] < done:
        assert not recorder.counts["failed"]
        await recorder.catch_up()


async def server_seconds(redis):
    info = await redis.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]


async def replayed(router, steps):
    """Seconds for a turn of each step: the router's, and Valkey's."""
    seconds = []
    async with fresh_recorder(router) as (recorder, redis):
        for step in steps:
            stored, own = await server_seconds(redis), time.process_time()
            await take(recorder, step)
            own, stored = time.process_time() - own, await server_seconds(redis) - stored
            seconds.append((own / len(step), stored / len(step)))
        assert recorder.breaks["pruning"] == len(steps[-1]), recorder.breaks
    return seconds


async def measure(router, api, size):
    steps = await played(router, api, *SIZES[size])
    # As in a router, full collections do not walk what was there before.
    settle_heap()
    runs = [await replayed(router, steps) for _ in range(REPEATS)]
    print(f"{api}, {len(steps[1][0].call.raw) >> 10} KB".ljust(20), end="")
    for part in (slice(1, -1), slice(1), slice(-1, None)):
        own, stored = zip(*[turn for run in runs for turn in run[part]], strict=True)
        print(f"{median(own) * 1e6:.0f} + {median(stored) * 1e6:.0f}".rjust(14), end="")
    print(flush=True)


async def main(sizes):
    print("Microseconds a turn, as router + Valkey")
    print(f"{'':20}{'appended':>14}{'first':>14}{'a break':>14}")
    async with capturing() as router:
        for size in sizes:
            for api in CHAT_LIKE:
                await measure(router, api, size)


if __name__ == "__main__":
    uvloop.run(main([*map(int, sys.argv[1:])] or SIZES))
