"""Faults that other routers have shipped, each in the smallest scenario that shows it."""

import asyncio
import threading
import time
from dataclasses import replace

import pytest

from tests.support.cluster import INSTANT, chat, router_for, sim_workers, text, until
from tests.support.pool import valkey
from warmroute.prompt.encoder import Encoder
from warmroute.replicas.books import SILENCE_SECONDS
from warmroute_bench.worker import WorkerConfig


@pytest.mark.parametrize("loss", ["age", "flush"])
async def test_a_stream_that_outlives_its_record_counts_once_and_never_below_zero(tokenizer, loss):
    with valkey() as store:
        async with (
            sim_workers(tokenizer, WorkerConfig()) as (sim,),
            router_for([sim.url], redis=store.url) as one,
            router_for([sim.url], redis=store.url) as two,
        ):
            loads = [router.workers[0].target.load for router in (one, two)]

            def counts_are(expected):
                assert all(load.requests in (0, 1) and load.tokens >= 0 for load in loads)
                return [load.requests for load in loads] == [expected] * 2

            async with one.stream(chat("Hi", max_tokens=100_000)) as response:
                await response.content.readany()
                sim.faults.freeze = True
                await until(lambda: counts_are(1))
                if loss == "flush":
                    store.flush()
                # Whatever either router had heard before now has lapsed by then.
                lapsed = time.monotonic() + SILENCE_SECONDS + 1
                await until(lambda: counts_are(1) and time.monotonic() > lapsed)
            sim.faults.freeze = False
            await until(lambda: counts_are(0))
            assert [load.tokens for load in loads] == [0, 0]


async def test_an_alias_neither_loads_a_tokenizer_again_nor_waits_for_a_stalled_one(
    tokenizer, monkeypatch
):
    release, load, sources = threading.Event(), Encoder.load, []

    def stalled(source, *rest):
        sources.append(str(source))
        release.wait()
        return load(source, *rest)

    body = chat(text(30_000), model="alias")
    async with sim_workers(tokenizer, replace(INSTANT, aliases=("alias",))) as (sim,):
        monkeypatch.setattr(Encoder, "load", stalled)
        try:
            async with router_for([sim.url], insights=False) as running:
                await until(lambda: sources)
                request = asyncio.create_task(running.post(body))
                async with running.http.get(f"{running.url}/health") as response:
                    assert response.status == 200
                assert (await request).status == 200
                release.set()
                await until(lambda: running.workers[0].reader.encoder)
                await running.settle()
                again = await running.post(body | {"model": "sim"})
        finally:
            release.set()
    assert sources == [str(tokenizer)]
    assert again.predicted == again.cached > 29_000
